"""What a maintainer reads."""

import hashlib
import re
from typing import get_args

import pytest
from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.records.findings import Finding
from auditbot.records.kinds import Kind
from auditbot.records.state import TrackerState
from auditbot.records.verdicts import Difference
from auditbot.runs import folder
from auditbot.triage import markers
from tests.support.github.sweeps import MIXED_DEVICES, bug, looping, missing_kernel, op, slow


def drafts(story, *findings, **how):
    story.triage(story.measure(*findings, **how), dry_run=True)
    return {path.name: path.read_text() for path in (story.out / "drafts").iterdir()}


def draft(story, finding, **how):
    (text,) = [text for name, text in drafts(story, finding, **how).items() if finding.id in name]
    return text


def missing(text, *expected):
    return [words for words in expected if words not in text]


def test_an_error_can_be_acted_on_without_measuring_again(story):
    finding = bug("RandomShear", "RandomAffine")
    assert not missing(
        draft(story, finding, commit="633951bd7aaaaaaa", flags={"tf32": "off"}),
        "# bug(augmentation): `RandomShear` and 1 more op fail on MPS: tensors on two devices",
        MIXED_DEVICES,
        "kornia/augmentation/ops.py:42, in RandomShear.forward\n    x = a + b",
        "moved with `.to(device)`, failed in **3 of 3 runs** on MPS, and in 0 of 3 on the CPU",
        "- on `cpu`: `b`",
        f"```python\n{finding.repro}```",
        op("RandomAffine"),
        "`0.8.3` at `633951bd7aaa`, torch `2.13.0`",
        "`Test chip`",
        "4 CPU threads",
        "`tf32=off`",
        "A bot, auditbot, wrote this issue.",
    )


def test_a_speed_finding_has_times_counts_lines_and_the_launch_cost(story):
    assert not missing(
        draft(story, looping("Rain", 800, ratio=12)),
        "`Rain` loses 110 ms to the CPU on MPS in `Rain.forward`: 800 launches at batch 8",
        "| batch 8 | 10 ms (9 ms to 11 ms, 3 samples) | 120 ms (120 ms to 120 ms, 3 samples) | 12× | 12× |",
        "270 µs with a sync and 17 µs in a chain",
        "| 256x256 | 200 | 100 | 2 |",
        "800 `aten::add`",
        "ops.py:42, in Rain.forward: 800 launches, 2 syncs\n    x = a + b",
    )


@pytest.mark.parametrize(("device_error", "shown"), [(0.25, "0.25"), (None, "another shape")])
def test_wrong_values_are_set_against_the_cpus_own_error(story, device_error, shown):
    finding = bug("Warp", kind="wrong-result", error="values differ")
    fault = replace(finding.evidence.fault, difference=Difference("result[0]", device_error, 1e-7, 2.0, 0.5))
    text = draft(story, replace(finding, evidence=replace(finding.evidence, fault=fault)))
    assert not missing(text, f"| `result[0]` | {shown}", "| 1e-07 | 2 | 50.0% |")


def test_a_prediction_says_so_everywhere(story):
    written = drafts(story, bug("RandomShear"), looping("Rain"), missing_kernel(), device="emulated-mps")
    for name, text in written.items():
        lines = [
            line for line in text.splitlines() if line.startswith("- [ ]" if "tracker" in name else "# ")
        ]
        assert lines
        assert all("(predicted)" in line for line in lines)
        assert "tracker" in name or "python -m auditbot.emulate script.py" in text


def test_a_cuda_figure_is_never_shown_as_mps(story):
    findings = [replace(f, repro=None) for f in (slow("Dilate"), looping("Rain", ratio=3))]
    for text in drafts(story, *findings, device="cuda").values():
        assert "MPS" not in re.sub("<!--.*?-->", "", text)


def test_no_draft_has_an_empty_section_however_little_is_known(story):
    bare = [
        Finding(id=f"{kind}-{owner}-{len(ops)}", kind=kind, owner=owner, device="mps", subjects=ops)
        for kind in get_args(Kind)
        for owner in ("library", "torch")
        for ops in ((), ("lib.op",))
    ]
    folder.write_findings(story.folder, bare)
    story.triage(findings=story.folder / "findings.json", dry_run=True)
    paths = list((story.out / "drafts").iterdir())
    assert len(paths) == len(bare) + 2
    for path in paths:
        text = re.sub("<!--.*?-->", "", path.read_text())
        assert not re.search(r"^## .*\s+(## |---|\Z)|(?<!`)``(?!`)", text, re.MULTILINE), path.name
        assert "tracker" in path.name or "None" not in text


def test_the_tracker_has_the_sections_of_the_original_audit(story):
    story.sweep(bug("RandomShear"), slow("Dilate"))
    headings = [heading.split()[0] for heading in re.findall("^## (.*)", story.tracker.body, re.MULTILINE)]
    assert headings == ["A.", "B.", "C.", "D.", "E.", "Health", "Tooling", "Environment"]
    assert not missing(story.tracker.body, "270 µs", "last sweep on 2026-01-08", "3 ops run, 0 skipped")


def test_held_bugs_come_first_with_place_and_remedy_and_minor_lines_fold(story):
    story.configure(max_new=0)
    story.sweep(bug("Faint", minor=True), bug("RandomShear"))
    shown, folded = story.section("A.").split("<details>")
    assert not missing(shown, "`RandomShear` fails", "ops.py:42", "where the input is", "**held:** over")
    assert "Faint" in folded


def test_minor_lines_give_way_before_the_prose(story):
    story.sweep(*(bug(f"Op{noise(n)}", error=noise(n), minor=True) for n in range(200)))
    assert not missing(story.tracker.body, "## Tooling", "did not fit")
    assert story.triage(story.last_run).writes == 0


def test_an_issue_folds_its_details_and_links_to_its_run(story, monkeypatch):
    for name, value in {"SERVER_URL": story.github.url, "REPOSITORY": "acme/audit", "RUN_ID": "7"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    story.sweep(bug(*(f"Op{n}" for n in range(15))))
    shown = re.sub("<details>.*?</details>", "", story.issue.body, flags=re.DOTALL)
    assert not missing(shown, MIXED_DEVICES, "```python", "/acme/audit/actions/runs/7)")
    assert missing(shown, "x = a + b", "Op14", "Test chip") == ["x = a + b", "Op14", "Test chip"]


def noise(number, length=64):
    return hashlib.sha256(str(number).encode()).hexdigest()[:length]


def test_a_huge_finding_fits(story):
    finding = bug(*(f"Op{noise(n, 12)}" for n in range(1200)), error="Error: " + "x`" * 100_000)
    story.configure(broken_share=1)
    assert story.sweep(replace(finding, repro="pass\n" * 50_000)) == ["create"]
    assert "and 1150 more" in story.issue.body


def test_a_long_tracker_drops_prose_then_the_lowest_rows_and_never_a_tick(story):
    findings = [bug(f"Op{n:03}{noise(n)}", error=f"Error{noise(n)}") for n in range(200)]
    by_rank = [finding.subjects[0].rpartition(".")[2][:5] for finding in sorted(findings, key=lambda f: f.id)]
    story.configure(max_new=0, max_writes=1)
    story.sweep(*(finding for finding in findings if by_rank[-1] in finding.subjects[0]))
    assert "## Tooling" in story.tracker.body
    story.tracker.tick(by_rank[-1])
    story.sweep(*findings)
    rows = markers.read_block(story.tracker.body, TrackerState).state.rows
    assert 50 < len(rows) < 200
    assert re.findall(r"- \[(.)\] `(Op\d+?)(?<=\d{3})", story.tracker.body) == [
        *((" ", name) for name in by_rank[: len(rows) - 1]),
        ("x", by_rank[-1]),
    ]
    assert "## Tooling" not in story.tracker.body
    assert story.triage(story.last_run).writes == 0


def test_a_finding_that_needs_a_default_device_says_so_wherever_it_is_named(story):
    found = bug("Blur", kind="unsupported-dtype", error="TypeError: no float64")
    found = replace(found, sightings=(replace(found.sightings[0], placement="default-device"),))
    result = story.cli("--dry-run", "--run", story.measure(found))
    [draft] = (story.out / "drafts").glob("unsupported-dtype-*")
    assert "fails on MPS as the default device" in draft.read_text().partition("\n")[0]
    assert "with a default device" in result.output
    assert "with a default device" in (story.out / "report.html").read_text()


def test_a_copy_that_lacks_a_macro_is_named_before_a_sweep(story, tmp_path):
    folder = tmp_path / "templates"
    folder.mkdir()
    (folder / "parts.md.j2").write_text("{% macro where() %}our own words{% endmacro %}")
    story.configure(templates=str(folder))
    with pytest.raises(InputError, match=r"'bisected'.*one of yours lacks \(.*templates/parts.md.j2\)"):
        story.sweep(bug("Blur"))
    assert not story.github.log


def test_a_kernel_that_refuses_some_arguments_is_not_called_unsupported(story):
    absent = missing_kernel("grid_sampler_3d")
    refusing = replace(absent, error="RuntimeError: Unsupported Bicubic interpolation")
    assert "is not supported" in draft(story, absent).partition("\n")[0]
    assert "refuses a call that the CPU takes" in draft(story, refusing).partition("\n")[0]
