"""A `uv` that needs no network: it installs by linking to the packages that the tests run with."""

import json
import os
import re
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

INSTALLED = Path(sysconfig.get_path("purelib"))


def main(arguments):
    with Path(os.environ["UV_LOG"]).open("a") as log:
        tokens = [name for name in os.environ if name.endswith("TOKEN") and name.startswith(("GH", "GITHUB"))]
        print(json.dumps({"arguments": arguments, "tokens": tokens}), file=log)
    if "venv" in arguments:
        venv.create(arguments[-1], symlinks=True)
        return
    if any(argument.startswith("torch==9.9.9") for argument in arguments):
        sys.exit("No solution found: there is no version of torch==9.9.9")
    if "--torch-backend=cpu" in arguments and os.environ.get("CPU_INDEX_IS_DOWN"):
        sys.exit("Failed to fetch\n::error::from uv")
    if target := next((each for each in arguments if each.startswith("--target=")), None):
        pretend_torch(Path(target.partition("=")[2]), re.search(r"torch(?:-|==)([^-]+)", arguments[-1])[1])
        return
    python = Path(arguments[arguments.index("--python") + 1])
    [site] = python.parent.parent.glob("lib/*/site-packages")
    if "kornia==0.8.3" in arguments:
        link(site, Path(os.environ["AUDITBOT_TEST_OLD_KORNIA"]).absolute().iterdir())
    if "-r" in arguments:
        listing = Path(arguments[arguments.index("-r") + 1])
        link(site, INSTALLED.iterdir() if listing.name == "pyproject.toml" else files_of(listing))
    elif nightly := os.environ.get("NIGHTLY_ON_THE_INDEX"):
        pretend_torch(site, nightly)


def pretend_torch(site, version):
    (site / f"torch-{version}.dist-info").mkdir(parents=True)
    (site / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")


def files_of(requirements):
    for name in re.findall(r"^[\w-]+", requirements.read_text(), re.MULTILINE):
        record = metadata.distribution(name).read_text("RECORD")
        yield from (INSTALLED / top for top in set(re.findall(r"^\w[^/,]*", record, re.MULTILINE)))


def link(site, sources):
    def key(path):  # A package that is there already stays, whatever its version.
        return re.sub(r"-\d.*\.dist-info", ".dist-info", path.name)

    present = set(map(key, site.iterdir()))
    for source in sources:
        # A .pth file would bring in auditbot, which the Action must find by itself.
        if key(source) not in present and source.suffix != ".pth":
            present.add(key(source))
            (site / source.name).symlink_to(source)


if __name__ == "__main__":
    main(sys.argv[1:])
