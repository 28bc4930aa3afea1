"""Torch's releases and nightlies, installed by the real uv from an index on this host."""

import json
import math
import random
import sys
from pathlib import Path

import pytest

from auditbot.commands.bisect.histories import KEPT_INSTALLS, TorchEnds, TorchHistory
from auditbot.config import load_config
from auditbot.errors import AuditError
from auditbot.github.torch_builds import APPLE_SILICON, commits_between, list_nightlies, wheels_on
from auditbot.records.changes import Bisection
from tests.bisect.index import built, on_main

DAYS = [f"9.0.0.dev202612{day:02}" for day in range(1, 9)]
ELSEWHERE = "cp27-none-win32"


def history_between(old, new, own=None):
    return TorchHistory(TorchEnds(old, new, python=Path(sys.executable)), load_config(None), own, math.inf)


def test_it_names_the_nightly_with_which_the_library_stops_importing(commit, bisect, index, tmp_path):
    commit("Start", __init__="import torch\nshuffle = torch.channel_shuffle\n")
    for number, day in enumerate(DAYS[:5]):
        change = "del torch.channel_shuffle" if number >= 1 else ""
        index.add(day, change, ELSEWHERE if number in (2, 3) else "py3-none-any")
    done = bisect("lib", "--old-torch", DAYS[0], "--new-torch", f"{DAYS[4]}+cpu")
    assert done.exit_code == 0, done.output
    found = json.loads((tmp_path / "out/bisect.json").read_text())
    assert (found["last_old"], found["first_new"], found["exact"]) == (DAYS[0], DAYS[1], True)
    assert found["skipped"] == [DAYS[2]]
    assert "no wheel" in done.stderr
    link = f"https://github.com/pytorch/pytorch/compare/{on_main(DAYS[0])}...{on_main(DAYS[1])}"
    assert f"torch's commits on main: {link}" in done.stdout


def test_releases_and_nightlies_are_steps_only_where_an_end_is_one(checkout, index):
    for version in ("8.9.0", "8.9.1", "8.10.0", "8.11.0rc1", "8.10.0.dev20261130", *DAYS[:2]):
        index.add(version)
    assert history_between("8.9", "8.10").steps == ["8.9.0", "8.9.1", "8.10.0"]
    assert history_between("8.10.0.dev20261130", DAYS[1]).steps == ["8.10.0.dev20261130", *DAYS[:2]]
    assert history_between("8.10", DAYS[1]).steps == ["8.10.0", *DAYS[:2]]


def test_the_torch_in_use_needs_no_install_and_may_have_left_the_index(checkout, index):
    index.add(DAYS[5])
    history = history_between(DAYS[0], DAYS[5], own=f"{DAYS[0]}+cpu")
    with history.source(DAYS[0]) as source:
        assert source.torch is None
    about = {
        "op": "op",
        "finding": "1",
        "kind": "crash",
        "change": "appears",
        "over": "torch",
        "device": "mps",
    }
    found = history.with_details(
        Bisection(**about, predicted=False, last_old=DAYS[0], first_new=DAYS[5], exact=True)
    )
    assert not found.exact
    assert f"no nightly before {DAYS[5]}" in found.notes[0]


def test_the_cache_keeps_the_last_few_and_any_that_is_in_use(checkout, index, tmp_path):
    for version in ("8.0.0", *DAYS):
        index.add(version)
    history, cache = history_between("8.0.0", DAYS[-1]), tmp_path / "cache/auditbot/torch"
    (cache / "partial-left-by-a-killed-run").mkdir(parents=True)
    with history.source("8.0.0") as in_use:
        for day in DAYS[:5]:
            with history.source(day) as source:
                assert day in (source.torch / "torch/__init__.py").read_text()
        assert (in_use.torch / "torch/__init__.py").exists()
    assert len(list(cache.iterdir())) == KEPT_INSTALLS
    index.asked.clear()
    with history.source(DAYS[4]):
        assert not index.asked


def test_a_damaged_wheel_leaves_nothing_in_the_cache(checkout, index, tmp_path):
    index.add(DAYS[0])
    index.add(DAYS[1])
    index.files[f"/files/torch-{DAYS[1]}+cpu-py3-none-any.whl"] = b"no zip"
    with pytest.raises(AuditError, match="uv cannot install it"), history_between(*DAYS[:2]).source(DAYS[1]):
        pass
    assert not any((tmp_path / "cache/auditbot/torch").iterdir())


def test_nightlies_are_listed_for_a_platform(index):
    index.add(DAYS[1], tag="cp312-cp312-macosx_14_0_arm64")
    index.add(DAYS[1], tag="cp313-cp313-macosx_14_0_arm64")
    index.add(DAYS[0], tag="cp312-cp312-macosx_11_0_arm64")
    index.add(DAYS[2], tag=ELSEWHERE)
    index.add(DAYS[3])
    assert list_nightlies(APPLE_SILICON) == DAYS[:2]


def test_the_range_is_on_main_or_says_why_not(index):
    def between(*versions):
        return commits_between(*((version, built(version)) for version in versions), "pytorch/pytorch", 5)

    for version in ("8.0.0", "8.0.1", "8.1.0"):
        index.add(version)
    commits, remark = between("8.0.1", "8.1.0")
    assert (commits.old, commits.new, commits.on_main, remark) == (on_main("8.0"), on_main("8.1"), True, None)
    for versions, words in [
        (("8.0.0", "8.0.1"), "left main at one commit"),
        (("8.1.0", DAYS[0]), "with 404"),
    ]:
        commits, remark = between(*versions)
        assert (commits.old, commits.new, commits.on_main) == (*map(built, versions), False)
        assert words in remark
    commits, remark = commits_between(("8.0.0", "Unknown"), ("8.1.0", built("8.1.0")), "pytorch/pytorch", 5)
    assert commits is None
    assert "8.0.0 does not say" in remark


def test_any_page_gives_only_wheels_of_torch():
    good = '<a href="../torch-9.0.0.dev20261201%2Bcpu-cp311-none-any.whl#sha256=0">'
    others = [
        '<a href="torch-9.1-py3-none-any.whl" data-yanked="">',
        '<a href="torchvision-9.1-py3-none-any.whl">',
        '<a href="file:///torch-9.1-py3-none-any.whl">',
        *('<a href="torch-9.1.tar.gz">', '<a href="http://[">', "<a href>", "<a>", "<![x", "&#x;", "<", '"'),
    ]
    chance = random.Random(0)
    for _ in range(200):
        page = good + "".join(chance.choices(others, k=6))
        [wheel] = wheels_on(page, "http://127.0.0.1/cpu/torch/")
        assert str(wheel.version) == "9.0.0.dev20261201"
        assert wheel.url.startswith("http://127.0.0.1/cpu/torch-9.0.0")
