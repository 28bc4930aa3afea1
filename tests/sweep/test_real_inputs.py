"""Faults that need pixel coordinates, real cameras, large or dark images, or a look at the gradient."""

import json

import pytest

from tests.support.sweeping import WITHOUT_PATCHES, auditbot, raised_by_reproducers, short_names, sweep

LIBRARY = ("--library", "planted_real_inputs")


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("real"), *LIBRARY, *WITHOUT_PATCHES)


@pytest.fixture(scope="module")
def drafts(audit, tmp_path_factory):
    out = tmp_path_factory.mktemp("drafts")
    done = auditbot("triage", "--dry-run", "--run", audit.path, "--out", out)
    assert done.returncode == 0, done.stderr
    return {path.name.split("-")[-2]: path.read_text() for path in (out / "drafts").glob("*-*-*.md")}


def fault_in(audit, culprit, family):
    [finding] = (
        f
        for f in audit.findings
        if f["culprit"].endswith(f":{culprit}") and f["sightings"][0].get("family") == family
    )
    return finding["evidence"]["fault"]


def test_exactly_the_planted_faults_merit_an_issue(audit):
    issues = {(*short_names(f), f["kind"], *f["settings"]) for f in audit.findings if not f["tracker_only"]}
    assert issues == {
        ("project", "wrong-result", "float16"),
        ("compose", "wrong-result", "autocast"),
        ("move", "wrong-result", "autocast"),
        ("centre_on", "wrong-result", "bfloat16"),
        ("right_half", "wrong-result", "float16", "bfloat16"),
        ("relative_contrast", "wrong-result", "float16"),
        ("detached_gain", "wrong-result", "backward"),
        ("scale_by", "wrong-result", "backward"),
        ("late_nan", "wrong-result", "backward"),
        ("flood", "launch-bound"),
        ("through_numpy", "device-placement"),
        ("add_ramp", "device-placement"),
    }


@pytest.mark.parametrize(
    ("culprit", "how", "start", "inputs"),
    [
        ("project", "overflows", "scaled = ", "real camera geometry"),
        ("compose", "rounds", "return K @ R", "real camera geometry"),
        ("centre_on", "rounds", "narrowed = ", "only `camera_matrix` in half"),
        ("right_half", "rounds", "columns = ", "4,202 pixels"),
        ("relative_contrast", "vanishes", "energy = ", ""),
    ],
)
def test_the_kernel_that_first_loses_a_value_is_blamed(audit, culprit, how, start, inputs):
    fault = fault_in(audit, culprit, "precision")
    assert (fault["trouble"]["how"], fault["trouble"]["frame"]) == (how, fault["culprit"])
    assert fault["culprit"]["source"].startswith(start)
    assert inputs in fault.get("inputs", "")


@pytest.mark.parametrize(
    ("culprit", "start"), [("detached_gain", "frozen = "), ("scale_by", "gain = "), ("_root", "root = ")]
)
def test_the_line_at_which_a_gradient_is_lost_or_becomes_infinite_is_blamed(audit, culprit, start):
    assert fault_in(audit, culprit, "backward")["culprit"]["source"].startswith(start)


def test_selections_with_one_mask_are_a_tracker_line_that_names_them(audit):
    [finding] = (f for f in audit.findings if f["evidence"].get("repeats"))
    repeats = finding["evidence"]["repeats"]
    assert (short_names(finding), finding["tracker_only"], repeats["spare"]) == ({"keep_bright"}, True, 2)
    assert [line["frame"]["source"].split()[0] for line in repeats["lines"]] == ["red", "green", "blue"]


def test_a_large_input_is_run_only_where_float32_shows_values_that_can_grow(audit):
    tried = {
        line["op"].rpartition(".")[2]
        for line in audit.journal
        if any("4,202" in name for name in line.get("by_input", ()))
    }
    assert "right_half" in tried
    assert not tried & {"blur", "detached_gain"}


def test_every_reproducer_fails(audit):
    findings = [f for f in audit.findings if f["error"]]
    assert raised_by_reproducers(findings).keys() == {f["id"] for f in findings}
    assert max(len(f["repro"].splitlines()) for f in findings) < 30


def test_a_draft_says_what_the_input_is_and_where_it_overflows(drafts):
    title, _, body = drafts["project"].partition("\n")
    assert "gives NaN or inf in float16, with real camera geometry" in title
    assert "`points_3d` holds points that are 3 to 500 metres from the camera" in body
    assert "float16 ends at 65,504" in body


def test_functions_that_all_need_autocast_off_share_an_issue(drafts):
    [draft] = (drafts[name] for name in ("compose", "move") if name in drafts)
    assert "- [ ] `compose`" in draft
    assert "- [ ] `move`" in draft
    assert "Turn autocast off" in draft
    assert "rounding the inputs in float32 moves it by" in draft


def test_correct_ops_get_no_issue(tmp_path):
    audit = sweep(tmp_path, "--library", "correct_ops", *WITHOUT_PATCHES)
    assert len(audit.run["exercised"]) == 25
    assert [json.dumps(f) for f in audit.findings if not f["tracker_only"]] == []
