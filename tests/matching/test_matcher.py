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


def test_the_reason_names_the_op_and_quotes_the_symptom():
    assert match(LOOP, REPORT).reason == 'names `fill_holes` in its title, and says "sync for each pixel"'


def test_the_reason_for_new_says_what_was_ruled_out():
    assert match(LOOP).reason == "no issue reports `fill_holes`"
    assert match(LOOP, issue(1, "fill_holes gives wrong values")).reason.startswith(
        "1 issue names `fill_holes`"
    )


@pytest.mark.parametrize("library", ["kornia", "roma"])
def test_another_op_is_known_by_the_name_of_whichever_library_is_audited(library):
    finding = replace(LOOP, subjects=(f"{library}.fill_holes",), location=f"{library}/holes.py:fill_holes")
    rival = issue(1, "thin is slow", f"```\nmask = {library}.fill_holes(mask)\n{library}.thin(mask)\n```")
    assert Matcher([rival], CONFIG, library).match(finding).kind == "new"


@pytest.mark.parametrize(
    ("library", "op", "helper", "kind"),
    [
        ("kornia", "RandomTilt", "TiltGenerator", "duplicate"),
        ("kornia", "RandomTilt3D", "TiltGenerator3D", "duplicate"),
        ("kornia", "RandomTilt3D", "TiltGenerator", "new"),
        ("roma", "RandomTilt", "TiltGenerator", "new"),
    ],
)
def test_a_helper_stands_for_its_op_where_the_config_says_so(library, op, helper, kind):
    finding = replace(LOOP, subjects=(f"{library}.{op}",), location=f"{library}/base.py:Base.forward")
    assert Matcher([issue(1, f"{helper} is slow")], CONFIG, library).match(finding).kind == kind


def test_a_tracker_counts_only_where_nothing_specific_does():
    assert numbers(match(LOOP, TRACKER)) == [2]
    assert numbers(match(LOOP, TRACKER, REPORT)) == [1]


def test_a_tracker_hands_a_finding_on_to_the_issue_that_it_cites():
    tracker = issue(2, "Tracking: GPU work", "Slow: `fill_holes` (#7); `thin_edges` (#8)")
    found = match(LOOP, tracker, issue(7, "Morphology is slow"), issue(8, "Thinning is slow"))
    assert (found.kind, numbers(found)) == ("duplicate", [7])


def test_a_cited_issue_that_names_the_op_gives_its_own_reason():
    tracker = issue(1, "Tracking: GPU work", "Slow: `fill_holes` (#7)")
    assert match(LOOP, tracker, replace(REPORT, number=7)).reason == match(LOOP, REPORT).reason


def test_a_tracker_that_cites_another_problem_is_only_possible():
    tracker = issue(2, "Tracking: GPU work", "Slow: `fill_holes` (#7)")
    assert match(LOOP, tracker, issue(7, "Morphology gives wrong values")).kind == "possible"


def test_state_orders_equal_reports_and_never_hides_one():
    abandoned = replace(REPORT, number=5, state="closed", is_pull_request=True)
    withdrawn = replace(REPORT, number=4, state="closed", state_reason="not_planned")
    assert numbers(match(LOOP, abandoned, withdrawn, REPORT)) == [1, 4, 5]
    assert match(LOOP, abandoned).kind == "duplicate"


def test_a_doubtful_issue_is_not_linked_beside_a_sure_one():
    doubtful = issue(3, "thin_edges is slow", "`fill_holes` is affected too.")
    assert match(LOOP, doubtful).kind == "possible"
    assert numbers(match(LOOP, doubtful, REPORT)) == [1]


def test_a_report_with_the_op_in_its_body_is_not_linked_beside_one_with_it_in_the_title():
    in_body = issue(3, "Morphology is slow", "`fill_holes` makes a sync for each pixel.")
    assert numbers(match(LOOP, in_body)) == [3]
    assert numbers(match(LOOP, in_body, REPORT)) == [1]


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


def test_an_op_that_only_calls_the_culprit_may_fail_in_other_code():
    finding = replace(LOOP, kind="device-placement", location="kornia/core/grid.py:_make_grid")
    title = "fill_holes mixes devices on CUDA"
    assert match(finding, issue(1, title, "See `_make_grid` in kornia/utils/grid.py.")).kind == "duplicate"
    assert match(finding, issue(1, title, "See kornia/image/holes.py.")).kind == "possible"


@pytest.mark.parametrize(
    ("aten_op", "error", "terms"),
    [
        ("aten::_linalg_solve_ex.result", None, ("linalg_solve_ex", "linalg_solve", "solve")),
        (
            "aten::max_pool2d_with_indices",
            "Fatal Python error: Aborted",
            ("max_pool2d_with_indices", "max_pool2d", "max_pool"),
        ),
        ("aten::upsample_bicubic2d", None, ("upsample_bicubic2d", "interpolate", "upsample")),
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
    body = "It makes a sync for each pixel.\n" + unit * (100_000 // len(unit))
    assert match(LOOP, replace(REPORT, body=body)).kind == "duplicate"


@pytest.mark.parametrize(
    ("kind", "title"),
    [
        ("launch-bound", "fill_holes: for loop skips the last pixel"),
        ("launch-bound", "fill_holes output is shifted 2x on retina images"),
        ("wrong-result", "fill_holes: add a precision argument (MPS)"),
        ("device-placement", "fill_holes: wrong placement of the centre on the GPU"),
    ],
)
def test_a_word_in_its_everyday_sense_makes_no_duplicate(kind, title):
    assert match(replace(LOOP, kind=kind), issue(1, title)).kind != "duplicate"
