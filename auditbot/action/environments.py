"""Makes the fresh environment that one sweep runs in."""

import re
import sys
from importlib import metadata
from pathlib import Path

from auditbot.action import commands
from auditbot.action.inputs import VERSION, is_nightly
from auditbot.errors import AuditError

ACTION_ROOT = Path(__file__).parents[2]
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"  # The `cpu` wheels have MPS.
_PINS = Path(__file__).with_name("requirements.txt")


def make_environment(folder: Path, torch: str, kornia: str, *extra: str) -> Path:
    """Return its Python."""
    failure = f"Cannot install torch {torch} and kornia {kornia}. Check those inputs and the network."

    def uv(*arguments: object) -> None:
        # From the Action's own folder, so that no project in the workspace configures uv.
        commands.run(["uv", "--directory", ACTION_ROOT, *arguments], failure=failure)

    python = folder / "bin" / "python"
    install = ("pip", "install", "--python", python)
    wanted = "torch" if torch in ("stable", "nightly") else f"torch=={torch}"
    uv("venv", "--no-project", "--python", sys.executable, folder)
    if is_nightly(torch):
        # Uncached, or each nightly would stay on the disk for good.
        uv(*install, "--no-cache", "--prerelease=allow", f"--default-index={NIGHTLY_INDEX}", wanted)
    uv(
        *install,
        "-r",
        ACTION_ROOT / "pyproject.toml",
        "-c",
        _PINS,
        wanted,
        *extra,
        *_kornia_arguments(kornia),
    )
    _check_channel(torch, _installed_torch(folder))
    return python


def _kornia_arguments(kornia: str) -> list[str]:
    if kornia == "latest":
        return []
    # Editable, so that the sweep finds the checkout's commit.
    return [f"kornia=={kornia}"] if re.fullmatch(VERSION, kornia) else ["--editable", kornia]


def _installed_torch(folder: Path) -> str:
    places = [str(place) for place in folder.glob("lib/*/site-packages")]
    return next((found.version for found in metadata.distributions(name="torch", path=places)), "nothing")


def _check_channel(asked: str, installed: str) -> None:
    """Installing a library can swap torch, and the results would then go to the wrong lane."""
    if is_nightly(asked) != is_nightly(installed):
        raise AuditError(
            f"torch {asked} was asked for, but {installed} was installed, so nothing was swept. "
            "Check that there is such a wheel for this machine, and that kornia's requirements allow it."
        )
