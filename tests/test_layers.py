"""Which packages may import torch and the network. The two halves meet only in the run folder."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import auditbot

ROOT = Path(auditbot.__file__).parent
TORCH = {"torch", "kornia", "numpy"}
NETWORK = {"github", "requests", "urllib", "urllib3", "http", "httpx", "ssl", "socket"}

# A package imports only those before it, and none of the other half.
SHARED = ("errors", "request", "shipped", "terminal", "records", "config")
MEASURING = ("devices", "emulate", "measure", "catalog", "workers", "rewrites", "sweep", "replay", "child")
TRIAGE = ("triage", "render", "report", "rehearsal", "compare", "github")
COMMANDS = ("filing", "check", "doctor", "action", "cli", "__main__")
LAYERS = (*SHARED, *MEASURING, *TRIAGE, *COMMANDS)
PURE = {*SHARED, *TRIAGE} - {"github"}


def package_of(module):
    return module.split(".")[1]


def imports_of(path):
    """Return what a file imports, inside its functions too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot follow"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


IMPORTS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): imports_of(path)
    for path in ROOT.rglob("*.py")
}


def packages_importing(libraries):
    return {
        package_of(module)
        for module, names in IMPORTS.items()
        if libraries & {name.partition(".")[0] for name in names}
    }


def test_only_the_measuring_half_imports_torch():
    assert {"measure"} <= packages_importing(TORCH) <= set(MEASURING)


def test_only_github_imports_the_network():
    assert packages_importing(NETWORK - {"socket"}) == {"github"}
    # A worker talks over a socket pair, and turns off all other sockets.
    assert packages_importing({"socket"}) <= {"child", "github", "workers"}


def test_every_package_has_a_layer():
    assert {package_of(module) for module in IMPORTS} - {"__init__"} == set(LAYERS)


@pytest.mark.parametrize("package", LAYERS)
def test_data_flows_one_way(package):
    below = LAYERS[: LAYERS.index(package) + 1]
    other_half = TRIAGE if package in MEASURING else MEASURING if package in TRIAGE else ()
    names = (name for module, names in IMPORTS.items() if package_of(module) == package for name in names)
    imported = {package_of(name) for name in names if name.startswith("auditbot.")}
    assert imported <= set(below) - set(other_half)


@pytest.mark.parametrize(
    ("packages", "absent"),
    [(PURE | {"cli"}, TORCH | {"github", "requests"}), ({*COMMANDS, "github", "sweep", "workers"}, TORCH)],
    ids=["pure", "filing and supervising"],
)
def test_nothing_brings_them_in_by_way_of_another_module(packages, absent):
    modules = [module for module in IMPORTS if package_of(module) in packages and "__" not in module]
    check = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_benchmarks_still_find_what_they_import():
    scripts = sorted(path.stem for path in (ROOT.parent / "benchmarks").glob("*.py"))
    command = [sys.executable, "-c", f"import {', '.join(f'benchmarks.{name}' for name in scripts)}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT.parent)
    assert done.returncode == 0, done.stderr
