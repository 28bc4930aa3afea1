"""Bugs that are still there, but hard to judge. No command calls them fixed, and no issue closes."""

import json
import os
import random
import re
import textwrap
from pathlib import Path

import pytest

from tests.support.checkouts import git
from tests.support.github.story import story  # noqa: F401
from tests.support.results import OBSTACLES, ODD_TYPES
from tests.support.sweeping import auditbot, short_names, sweep

WHEN_WRONG = ["image.is_mps", "image.dtype == torch.float16", "not image.is_contiguous()"]
# In a real worker, the limit of time is met too. The op would sleep for far longer.
BLOCKS = [*OBSTACLES.values(), "if not image.is_mps: time.sleep(3600)"]
BLOCKED = [f"op{number}" for number in range(len(BLOCKS))]
SETTINGS = ["--setting", "plain", "--setting", "float16", "--setting", "strided"]


def op(name, when, *lines):
    body = "\n".join([f"is_wrong = {when}", "out = image * (0 if is_wrong else 2)", *lines])
    return f"def {name}(image):\n{textwrap.indent(body, '    ')}\n"


def library(ops):
    return "\n".join(["import io, itertools, random, time, torch", *ops])


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """A checkout whose commit has a bug in each op. Its edits mend one, and put obstacles in the others."""
    folder, chance = tmp_path_factory.mktemp("blocked"), random.Random(22)
    when = {name: chance.choice(WHEN_WRONG) for name in (*BLOCKED, "mended")}
    source, config = folder / "checkout/hard/__init__.py", folder / "config.yaml"
    source.parent.mkdir(parents=True)
    limits = {"timeout_s": 8, "seeds": 1}
    settings = {"sweep": limits, "libraries": {"hard": {"supports": ["float16", "strided"]}}}
    config.write_text(json.dumps({"library": "hard", "device": "emulated-mps", **settings}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "checkout")
        source.write_text(library(op(name, when[name], "return out") for name in when))
        git("init", "-q", "-b", "main")
        git("add", "-A")
        git("commit", "-q", "-m", "Add bugs")
        old = sweep(folder / "old", "--config", config, *SETTINGS, path=[Path.cwd()])

        blocks = zip(BLOCKED, BLOCKS, strict=True)
        edited = [op(name, when[name], block, f"return {chance.choice(ODD_TYPES)}") for name, block in blocks]
        source.write_text(library([*edited, op("mended", "False", "return out")]))
        new = sweep(folder / "new", "--config", config, *SETTINGS, path=[Path.cwd()])
        yield old, new, lambda *arguments: auditbot(*arguments, "--config", config, PATH=os.environ["PATH"])


def fixed_ops(old, out):
    fixed = json.loads((out / "compare.json").read_text())["fixed"]
    return {name for finding in old.findings if finding["id"] in fixed for name in short_names(finding)}


def test_compare_calls_only_the_mended_op_fixed(sides, tmp_path):
    old, new, _ = sides
    assert {name for finding in old.findings for name in short_names(finding)} == {*BLOCKED, "mended"}
    auditbot("compare", old.path, new.path, "--out", tmp_path)
    assert fixed_ops(old, tmp_path) == {"mended"}


def test_triage_closes_only_the_issue_of_the_mended_op(sides, story):  # noqa: F811
    old, new, _ = sides
    story.configure(predicted=True, max_new=20, max_open=20, close_after=1)
    story.triage(old.path)
    assert len(story.issues) == len(BLOCKED) + 1
    story.triage(new.path)
    [closed] = (issue for issue in story.issues if issue.state == "closed")
    assert "mended" in closed.title


def test_review_calls_only_the_mended_op_fixed(sides, tmp_path):
    old, _, run = sides
    run("review", "main", "--run", old.path, "--out", tmp_path)
    assert fixed_ops(old, tmp_path) == {"mended"}


def test_check_clears_only_the_mended_op(sides):
    *_, run = sides
    done = run("check", *BLOCKED[2:5], "mended", "--against", "main", *SETTINGS)
    assert re.findall(r"^`hard\.(\w+)` in .*: no finding", done.stdout, re.MULTILINE) == ["mended"], done
    assert done.returncode != 0
