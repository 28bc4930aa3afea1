"""What `import-linter` cannot see: the standard library's network, imports at run time, and declarations."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import auditbot

ROOT = Path(auditbot.__file__).parent
TORCH = {"torch", "kornia", "numpy"}
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
    if (path.parent / "__init__.py").exists()  # The others are data, such as the doctor's planted library.
}


def package_of(module):
    return module.split(".")[1]


def libraries_of(tree):
    names = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in names}


def packages_importing(*libraries):
    return {package_of(module) for module, tree in TREES.items() if libraries_of(tree) & set(libraries)}


def test_only_github_imports_the_network():
    assert packages_importing("requests", "urllib", "urllib3", "http", "httpx", "ssl") == {"github"}
    # A worker talks to the parent over a socket pair, and turns off all other sockets.
    assert packages_importing("socket") <= {"worker", "engine", "github"}


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["project"]
    # The plugin is loaded by the user's own pytest.
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in project["dependencies"]} | {"pytest"}
    imported = set().union(*map(libraries_of, TREES.values())) - sys.stdlib_module_names - {"auditbot"}
    distributions = packages_distributions()
    assert {distributions[name][0].lower() for name in imported} <= declared


def test_a_class_name_has_one_meaning_with_an_underscore_or_without():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("packages", "absent"),
    [
        ({"cli", "runs", "triage", "render", "engine"}, TORCH | {"github", "requests"}),
        ({"commands", "action", "github"}, TORCH),
    ],
    ids=["offline", "filing"],
)
def test_nothing_brings_them_in_by_way_of_another_library(packages, absent):
    modules = [module for module in TREES if package_of(module) in packages and "__" not in module]
    check = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_benchmarks_still_find_what_they_import():
    scripts = sorted(path.stem for path in (ROOT.parent / "benchmarks").glob("*.py"))
    command = [sys.executable, "-c", f"import {', '.join(f'benchmarks.{name}' for name in scripts)}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT.parent)
    assert done.returncode == 0, done.stderr
