"""Ranking, reasons, and text that is meant to hurt."""

import subprocess
import sys
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue
from auditbot.records.kinds import Kind
from auditbot.triage.matcher import Matcher, search_terms

CONFIG = load_config()
CONFIG = replace(CONFIG, github=replace(CONFIG.github, torch_repository="PyTorch/PyTorch"))

LOOP = Finding(
    id="loop",
    kind="launch-bound",
    owner="library",
    device="mps",
    subjects=("kornia.image.fill_holes",),
    location="kornia/image/holes.py:fill_holes",
)
KERNEL = Finding(
    id="kernel", kind="slow-path", owner="torch", device="mps", subjects=(), aten_op="aten::cumsum"
)


def issue(number, title, body="", repository="kornia/kornia", **more):
    return Issue(repository=repository, number=number, title=title, body=body, **more)


def match(finding, *issues):
    return Matcher(issues, CONFIG, "kornia").match(finding)


def numbers(found):
    return [each.number for each in found.issues]


REPORT = issue(1, "fill_holes is slow", "It makes a sync for each pixel.")
TRACKER = issue(2, "Tracking: GPU work", "Slow: `fill_holes`, `thin_edges`")
PROVEN = replace(REPORT, body="It makes a sync for each pixel, in kornia/image/holes.py.")

STRAY = replace(LOOP, kind="device-placement", location="kornia/core/grid.py:_make_grid")
MISSING = replace(LOOP, kind="missing-op", aten_op="aten::kthvalue")
VIEW = replace(LOOP, kind="crash", error="RuntimeError: view size is not compatible with input tensor's size")
SLOW_KERNEL = replace(LOOP, kind="slow-path", aten_op="aten::cummax")
TWO_DEVICES = "RuntimeError: Expected all tensors to be on the same device"


def traceback_in(function):
    return f'File "/env/kornia/core/grid.py", line 1, in {function}\n{TWO_DEVICES}'


@pytest.mark.parametrize(
    ("finding", "title", "words", "proof", "shared"),
    [
        (VIEW, "fill_holes fails on MPS", "It raises.", VIEW.error, "error"),
        (STRAY, "fill_holes mixes devices", "", TWO_DEVICES, "error"),
        (STRAY, "fill_holes mixes devices", traceback_in("other"), traceback_in("_make_grid"), "traceback"),
        (STRAY, "fill_holes mixes devices", "See kornia/image/holes.py.", "See `_make_grid`.", "culprit"),
        (LOOP, "fill_holes is slow", "See kornia/image/holes.py.", PROVEN.body, "culprit"),
        (MISSING, "fill_holes is not supported", "On a Mac.", "On a Mac it needs `kthvalue`.", "kernel"),
        (SLOW_KERNEL, "fill_holes is slow", PROVEN.body, "The time is in torch.cummax.", "kernel"),
    ],
)
def test_words_alone_are_possible_and_what_is_shared_makes_a_duplicate(finding, title, words, proof, shared):
    assert match(finding, issue(1, title, words)).kind == "possible"
    found = match(finding, issue(1, title, proof))
    assert (found.kind, found.reason.partition(":")[0]) == ("duplicate", f"has the same {shared}")


@pytest.mark.parametrize(
    ("kind", "op", "title", "answer"),
    [
        ("launch-bound", "LoFTR", "LoFTR: matching performance drops on night images", "possible"),
        ("missing-op", "RandomCrop", "RandomCrop: missing type hints, seen on macOS", "possible"),
        ("launch-bound", "fill_holes", "fill_holes: for loop skips the last pixel", "new"),
        ("launch-bound", "fill_holes", "fill_holes output is shifted 2x on retina images", "new"),
        ("wrong-result", "fill_holes", "fill_holes: wrong link in its tutorial for MPS", "possible"),
        ("device-placement", "fill_holes", "fill_holes: wrong placement of the centre on the GPU", "new"),
    ],
)
def test_a_word_in_its_everyday_sense_makes_no_duplicate(kind, op, title, answer):
    function = f"{op}.forward" if op[0].isupper() else op
    finding = replace(LOOP, kind=kind, subjects=(f"kornia.{op}",), location=f"kornia/ops.py:{function}")
    assert match(finding, issue(1, title, f"I call `{op}` in my `forward`.")).kind == answer


NOT_THERE = "NotImplementedError: The operator 'aten::{}' is not currently implemented for the MPS device."
ABSENT = replace(KERNEL, kind="missing-op", error=NOT_THERE.format("cumsum"))
LIMITED = replace(ABSENT, error="RuntimeError: cumsum needs fewer than 65536 rows, which is not supported")
UNIQUE = replace(KERNEL, aten_op="aten::_unique2")


@pytest.mark.parametrize(
    ("finding", "title", "body", "is_linked"),
    [
        (ABSENT, "Implement `torch.cumsum` for MPS", "", True),
        (ABSENT, "`torch.cumsum` is not supported on MPS for more than 65536 rows", "", False),
        (LIMITED, "Implement `torch.cumsum` for MPS", "", False),
        (LIMITED, "`torch.cumsum` fails on MPS", LIMITED.error, True),
        (KERNEL, "`torch.cumsum` is slow on MPS", "One call takes 40 ms.", True),
        (KERNEL, "`torch.cumsum` is slow on MPS", "I call it in a loop, with a sync for each row.", False),
        (UNIQUE, "`torch.unique` is slow on MPS", "", True),
        (UNIQUE, "`torch.unique(x, dim=0)` is slow on MPS", "", False),
        (replace(UNIQUE, aten_op="aten::unique_dim"), "`aten::_unique2` is slow on MPS", "", False),
    ],
)
def test_two_reports_about_one_kernel_can_differ(finding, title, body, is_linked):
    assert (match(finding, issue(1, title, body, "pytorch/pytorch")).kind == "duplicate") == is_linked


@pytest.mark.parametrize(
    ("kind", "title", "body", "answer"),
    [
        ("wrong-result", "fill_holes gives wrong results on MPS", "", "duplicate"),
        ("wrong-result", "fill_holes gives wrong results on MPS", "It is `_other_helper`.", "possible"),
        ("launch-bound", "fill_holes is slow", "On my RTX it makes a sync for each pixel.", "duplicate"),
        ("launch-bound", "fill_holes: performance drops at night", "In my loop, on an RTX.", "possible"),
        ("launch-bound", "fill_holes is slow on MPS", "One sort takes all the time.", "possible"),
    ],
)
def test_a_plain_statement_of_the_symptom_on_a_gpu_is_a_duplicate(kind, title, body, answer):
    assert match(replace(LOOP, kind=kind), issue(1, title, body)).kind == answer


@pytest.mark.parametrize("function", ["Fill.forward", "forward"])
def test_the_forward_of_another_class_is_not_the_culprit(function):
    finding = replace(STRAY, subjects=("kornia.Fill",), location=f"kornia/fill.py:{function}")
    assert (
        match(finding, issue(1, "Device mismatch", "In `Thin.forward` a mask stays on the CPU.")).kind
        == "new"
    )


def test_the_reason_names_the_op_and_quotes_the_symptom():
    assert match(LOOP, REPORT).reason == 'names `fill_holes` in its title, and says "slow"'


def test_the_reason_for_new_says_what_was_ruled_out():
    assert match(LOOP).reason == "no issue reports `fill_holes`"
    assert "named in 1" in match(LOOP, issue(1, "fill_holes gives wrong values")).reason


@pytest.mark.parametrize("library", ["kornia", "roma"])
def test_another_op_is_known_by_the_name_of_whichever_library_is_audited(library):
    finding = replace(LOOP, subjects=(f"{library}.fill_holes",), location=f"{library}/holes.py:fill_holes")
    rival = issue(1, "thin is slow", f"```\nmask = {library}.fill_holes(mask)\n{library}.thin(mask)\n```")
    assert Matcher([rival], CONFIG, library).match(finding).kind == "new"


@pytest.mark.parametrize(
    ("library", "op", "helper", "kind"),
    [
        ("kornia", "RandomTilt", "TiltGenerator", "possible"),
        ("kornia", "RandomTilt3D", "TiltGenerator3D", "possible"),
        ("kornia", "RandomTilt3D", "TiltGenerator", "new"),
        ("roma", "RandomTilt", "TiltGenerator", "new"),
    ],
)
def test_a_helper_stands_for_its_op_where_the_config_says_so(library, op, helper, kind):
    finding = replace(LOOP, subjects=(f"{library}.{op}",), location=f"{library}/base.py:Base.forward")
    assert Matcher([issue(1, f"{helper} is slow")], CONFIG, library).match(finding).kind == kind


def test_state_orders_equal_reports_and_never_hides_one():
    abandoned = replace(PROVEN, number=5, state="closed", is_pull_request=True)
    withdrawn = replace(PROVEN, number=4, state="closed", state_reason="not_planned")
    assert numbers(match(LOOP, abandoned, withdrawn, PROVEN)) == [1, 4, 5]
    assert match(LOOP, abandoned).kind == "duplicate"


def test_a_person_is_shown_every_doubtful_issue_but_none_is_linked_beside_a_proven_one():
    aside = issue(3, "thin_edges is slow", "`fill_holes` is affected too.")
    assert numbers(match(LOOP, TRACKER, aside, REPORT)) == [1, 3, 2]
    assert numbers(match(LOOP, TRACKER, aside, REPORT, replace(PROVEN, number=4))) == [4]


def test_a_kernel_is_linked_in_torch_before_the_library():
    ours = issue(1, "torch.cumsum is slow on MPS")
    theirs = replace(ours, number=2, repository="pytorch/pytorch")
    assert numbers(match(KERNEL, ours)) == [1]
    assert numbers(match(KERNEL, ours, theirs)) == [2]


def test_a_profile_does_not_report_every_kernel_in_it():
    kernels = ["cumsum", "add", "mul", "sub", "div", "cat", "view", "copy_", "sort"]
    profile = "\n".join(f"aten::{name} 12.5 ms" for name in kernels)
    found = match(KERNEL, issue(1, "torch.sort is slow on MPS", f"```\n{profile}\n```", "pytorch/pytorch"))
    assert found.kind == "new"


def test_a_stock_error_in_one_of_a_culprits_many_callers_proves_nothing():
    finding = replace(STRAY, subjects=(*STRAY.subjects, *(f"kornia.other{n}" for n in range(5))))
    assert match(finding, issue(1, "fill_holes fails", TWO_DEVICES)).kind == "possible"


@pytest.mark.parametrize(
    ("aten_op", "error", "terms"),
    [
        ("aten::_linalg_solve_ex.result", None, ("linalg_solve_ex", "linalg_solve", "solve")),
        (
            "aten::max_pool2d_with_indices",
            "Fatal Python error: Aborted",
            ("max_pool2d_with_indices", "max_pool2d", "max_pool"),
        ),
        ("aten::upsample_bicubic2d", None, ("upsample_bicubic2d", "upsample_bicubic", "interpolate")),
        ("aten::roll", 'RuntimeError: MPS: Unsupported wrap mode "x"', ("roll", "Unsupported wrap mode")),
        (None, "The operator 'aten::roll.out' is not currently implemented for the MPS device.", ("roll",)),
    ],
)
def test_search_terms(aten_op, error, terms):
    assert search_terms(replace(KERNEL, aten_op=aten_op, error=error)) == terms


def test_torch_is_not_searched_for_the_librarys_findings():
    assert search_terms(replace(LOOP, aten_op="aten::cumsum")) == ()


def test_matching_loads_neither_torch_nor_the_github_client():
    check = "import sys, auditbot.triage.matcher; sys.exit(bool({'torch', 'github'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


FRAGMENTS = st.sampled_from(
    [
        *[
            "fill_holes",
            "`cumsum`",
            "aten::cumsum",
            "kornia/image/holes.py",
            "slow",
            "wrong",
            "MPS",
            "tracker",
        ],
        *[
            "RuntimeError: ",
            "two devices",
            "not supported",
            "@someone",
            "#1",
            "https://example.org/a",
            "<!--",
        ],
        *["```", "\n", "\r\n", " ", ", ", ". ", "|", "but", "works"],
    ]
)
TEXTS = st.lists(FRAGMENTS | st.text(max_size=5), max_size=25).map(" ".join)
FINDINGS = st.builds(
    replace,
    st.sampled_from([LOOP, KERNEL]),
    kind=st.sampled_from(get_args(Kind)),
    error=st.none() | TEXTS,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(FINDINGS, TEXTS, TEXTS)
def test_any_text_gives_a_sound_match_with_an_inert_reason(finding, title, body):
    found = match(finding, issue(1, title, body))
    assert (found.kind == "new") == (not found.issues)
    assert len(found.reason.splitlines()) == 1
    assert not any(mark in found.reason for mark in ("@", "#", "<", "://"))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(FINDINGS, st.lists(TEXTS, max_size=3).map(tuple), st.none() | TEXTS, st.none() | TEXTS)
def test_any_finding_can_be_matched_and_searched_for(finding, subjects, location, aten_op):
    finding = replace(finding, subjects=subjects, location=location, aten_op=aten_op)
    assert match(finding, REPORT, TRACKER).reason
    assert all(term.strip() and '"' not in term for term in search_terms(finding))


@pytest.mark.parametrize(
    "unit",
    [
        *["a", "A", "_", "1.", "a/", "<!--", " ", "fill_holes ", "not ", ".py ", "Error: ", "1 ms ", "a_* "],
        *[
            "> ",
            "- ",
            "- a\n  ",
            "|a",
            "|a|\n|-|\n",
            "[",
            "{a,b}",
            "```\n",
            "a\n",
            "File kornia/a.py ",
            "A.",
            "1",
        ],
    ],
)
def test_a_huge_repetitive_body_is_still_read(unit):
    body = f"{PROVEN.body}\n" + unit * (100_000 // len(unit))
    assert match(LOOP, replace(REPORT, body=body)).kind == "duplicate"
