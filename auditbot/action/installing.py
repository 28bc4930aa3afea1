"""Makes the fresh environment, with torch and the library, in which a step measures."""

import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from auditbot.action import runner
from auditbot.action.inputs import VERSION, is_nightly
from auditbot.action.programs import ACTION_ROOT, run
from auditbot.errors import AuditError
from auditbot.github.torch_builds import nightly_index
from auditbot.runs.order import nightly_date

_MAX_NIGHTLY_DAYS = 3
_PINS = Path(__file__).with_name("requirements.txt")


def make_environment(
    folder: Path, torch: str, kornia: str, extra: Sequence[str] = (), *, without_cuda: bool = False
) -> Path:
    """Return its Python."""
    failure = f"Cannot install torch {torch} and kornia {kornia}. Check those inputs and the network."

    def uv(*arguments: object, failure: str = failure) -> None:
        # From the Action's own folder, so that no project in the workspace configures uv.
        run(["uv", "--directory", ACTION_ROOT, *arguments], failure=failure)

    python = folder / "bin" / "python"
    install = ("pip", "install", "--python", python)
    wanted = "torch" if torch in ("stable", "nightly") else f"torch=={torch}"
    uv("venv", "--no-project", "--python", sys.executable, folder)
    if is_nightly(torch):
        # Uncached, or each nightly would stay on the disk for good. Without its dependencies, since
        # uv would go back to an older nightly if that index lacked one. They come from PyPI below.
        options = ("--no-cache", "--no-deps", "--prerelease=allow", f"--default-index={nightly_index()}")
        uv(*install, *options, wanted, failure=f"{failure} PyTorch keeps a nightly for about 60 days.")
    packages = ("-r", ACTION_ROOT / "pyproject.toml", "-c", _PINS, wanted, *extra, *_kornia_arguments(kornia))
    if without_cuda and sys.platform == "linux" and not is_nightly(torch):
        # PyPI's torch brings gigabytes of CUDA. With this option uv asks PyTorch's index only for
        # PyTorch's own packages, so that index cannot stand in for any other.
        try:
            uv(*install, "--torch-backend=cpu", *packages)
        except AuditError:
            print("The install with torch for the CPU failed. Trying PyPI's larger torch.", flush=True)
            uv(*install, *packages)
    else:
        uv(*install, *packages)
    _check_torch(torch, _installed_torch(folder))
    return python


def _kornia_arguments(kornia: str) -> list[str]:
    if kornia == "latest":
        return []
    # Editable, so that the sweep finds the checkout's commit.
    return [f"kornia=={kornia}"] if re.fullmatch(VERSION, kornia) else ["--editable", kornia]


def _installed_torch(folder: Path) -> str:
    places = [str(place) for place in folder.glob("lib/*/site-packages")]
    return next((found.version for found in metadata.distributions(name="torch", path=places)), "nothing")


def _check_torch(asked: str, installed: str) -> None:
    # Installing a library can swap torch, and the results would then go to the wrong lane.
    if is_nightly(asked) != is_nightly(installed):
        raise AuditError(
            f"torch {asked} was asked for, but {installed} was installed, so nothing was swept. "
            "Check that there is such a wheel for this machine, and that kornia's requirements allow it."
        )
    built = nightly_date(installed)
    if asked == "nightly" and built and (days := (datetime.now(UTC) - built).days) > _MAX_NIGHTLY_DAYS:
        runner.warn(f"The newest nightly for this machine, torch {installed}, is {days} days old.")
