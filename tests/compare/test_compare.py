"""`auditbot compare`, on made-up run folders. tests/action compares two real sweeps."""

import functools
import json
import random
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from auditbot.cli import main
from auditbot.commands.compare import compare_sweeps
from auditbot.records.cases import CallForm
from auditbot.records.findings import Sighting
from auditbot.records.measurements import Counts, Timing
from auditbot.records.runs import LaunchCost
from auditbot.records.verdicts import Reason
from auditbot.render.templates import MAX_COMMENT_BYTES, Templates
from tests.support.github.sweeps import bug, looping, measurement, op, save, slow, sweep

SHEAR, BLUR = bug("RandomShear"), bug("RandomBlur")
compiled_once = functools.cache(Templates)


@dataclass
class Compared:
    status: int
    text: str
    file: dict | None


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr("auditbot.commands.compare.Templates", compiled_once)

    def compare(old, new):
        folders = [
            given if isinstance(given, str) else str(save(given, tmp_path / name))
            for name, given in (("old", old), ("new", new))
        ]
        result = CliRunner().invoke(
            main, ["compare", *folders, f"--out={tmp_path}/out"], catch_exceptions=False
        )
        written = tmp_path / "out/compare.json"
        return Compared(
            result.exit_code, result.output, json.loads(written.read_text()) if written.exists() else None
        )

    return compare


def timed(name, *device_ms, cpu_ms=10.0, launches=20, shape="1024x1024", setup=""):
    """Return a case's count and its timing. One figure stands for three equal samples."""
    samples = tuple(ms / 1000 for ms in (device_ms * 3 if len(device_ms) == 1 else device_ms))
    counts = Counts(aten_calls=1, launches=launches, syncs=0, tiny=0, written_bytes=9, kernels={}, lines=())
    timing = Timing((cpu_ms / 1000,) * len(samples), samples, 9.0, "not slower")
    both = (
        measurement(Sighting(op(name), "count", "to", shape), counts=counts),
        measurement(Sighting(op(name), "time", "to", shape), timing=timing),
    )
    return [replace(made, case=replace(made.case, setup=setup)) for made in both]


def twice(name, *device_ms, **more):
    return [*timed(name, *device_ms, **more), *timed(name, *device_ms, shape="batch 8", **more)]


def on(made, **environment):
    return replace(made, run=replace(made.run, environment=replace(made.run.environment, **environment)))


def verdict(old, new):
    times = compare_sweeps(sweep(measurements=old), sweep(measurements=new)).times
    return (
        "slower"
        if times.slower
        else "faster"
        if times.faster
        else "same"
        if times.timed_ops
        else "not compared"
    )


def test_new_and_fixed_findings_are_listed_and_only_a_new_one_is_exit_1(compare):
    both = bug("Both")
    result = compare(sweep(SHEAR, both, passing=[BLUR]), sweep(BLUR, both, passing=[SHEAR]))
    assert (result.status, result.file["format"]) == (1, 1)
    assert (result.file["new"], result.file["fixed"]) == ([BLUR.id], [SHEAR.id])
    new, _, fixed = result.text.partition("### Fixed")
    assert "| `RandomBlur` | device-placement |" in new
    assert "| `RandomShear` | device-placement |" in fixed
    assert "Findings in both runs: 1." in result.text
    assert compare(sweep(SHEAR), sweep(passing=[SHEAR])).status == 0


def at_another_line(finding):
    """Made-up bugs share one line and one misplaced tensor, by which each is another's new name."""
    fault = finding.evidence.fault
    frame = replace(fault.culprit, source="y = c * d")
    fault = replace(fault, frames=(frame,), culprit=frame, tensors={"c": "mps", "d": "cpu"})
    return replace(finding, evidence=replace(finding.evidence, fault=fault))


REWORDED = bug("RandomShear", culprit="other", error="Another error")
OUT_OF_MEMORY = [measurement(SHEAR.sightings[0], "unknown", reason="out of memory")]


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (sweep(unrun=[SHEAR]), "its case did not run"),
        (sweep(measurements=OUT_OF_MEMORY), "out of memory"),
        (sweep(bug("RandomShear", kind="crash", error="Abort")), "did not pass"),
        (sweep(at_another_line(REWORDED)), "it fails in another way"),
        (sweep(REWORDED), "its culprit moved"),
        (sweep(bug("RandomShear", culprit="renamed")), "its culprit moved"),
        (sweep(), "no longer public"),
        (sweep(passing=[SHEAR], device="emulated-mps"), "different devices"),
        (sweep(passing=[SHEAR], device="cuda"), "different devices"),
    ],
)
def test_a_finding_that_is_merely_absent_is_not_fixed(new, reason):
    compared = compare_sweeps(sweep(SHEAR), new).as_file()
    assert compared.fixed == ()
    assert reason in compared.unknown[SHEAR.id]


@pytest.mark.parametrize(
    ("old", "is_new"),
    [
        (sweep(), True),  # The op itself is new.
        (sweep(bug("RandomShear", kind="crash", error="Abort")), True),
        (sweep(unrun=[SHEAR]), False),
        (sweep(measurements=OUT_OF_MEMORY), False),
        (
            sweep(
                measurements=[
                    measurement(SHEAR.sightings[0], "fail", faults=(SHEAR.evidence.fault,)),
                    replace(OUT_OF_MEMORY[0], confirms=True),
                ]
            ),
            False,
        ),
        (sweep(bug("RandomShear", culprit="renamed")), False),
    ],
)
def test_a_finding_is_new_only_if_the_old_run_could_have_shown_it(old, is_new):
    assert compare_sweeps(old, sweep(SHEAR)).new == ((SHEAR,) if is_new else ())


@pytest.mark.parametrize("code", sorted(set(Reason) - {Reason.HIDDEN}))
def test_a_wrong_result_is_neither_fixed_nor_new_beside_values_that_were_not_compared(code):
    wrong = bug("Warp", kind="wrong-result", error="values differ")
    unjudged = sweep(measurements=[measurement(wrong.sightings[0], "unknown", code=code)])
    assert compare_sweeps(sweep(wrong), unjudged).fixed == ()
    assert compare_sweeps(unjudged, sweep(wrong)).new == ()


def test_an_error_comes_and_goes_in_a_call_whose_values_cannot_be_compared():
    ran = sweep(measurements=[measurement(SHEAR.sightings[0], "unknown", code=Reason.RANDOM_VALUES)])
    assert compare_sweeps(ran, sweep(SHEAR)).new == (SHEAR,)
    assert compare_sweeps(sweep(SHEAR), ran).fixed == (SHEAR,)


def test_a_bug_whose_op_moved_to_another_module_is_neither_new_nor_fixed():
    name = "kornia.geometry.RandomShear"
    moved = replace(
        SHEAR,
        id="moved",
        subjects=(name,),
        culprit="kornia.geometry.shear:RandomShear.forward",
        sightings=(replace(SHEAR.sightings[0], op=name),),
    )
    compared = compare_sweeps(sweep(SHEAR), sweep(moved)).as_file()
    assert (compared.new, compared.fixed) == ((), ())
    assert all("its culprit moved" in compared.unknown[finding.id] for finding in (SHEAR, moved))


def test_what_rests_on_times_is_neither_fixed_nor_new_beside_a_run_with_none():
    finding = looping("Line", rests_on_timing=True)
    untimed = on(sweep(passing=[finding]), virtual=True, timed=False)
    assert compare_sweeps(sweep(finding), untimed).fixed == ()
    assert compare_sweeps(untimed, sweep(finding)).new == ()


def test_times_are_compared_with_a_run_whose_cases_have_no_form():
    new = [replace(m, case=replace(m.case, form=CallForm(on_module=True))) for m in twice("Median", 90)]
    assert verdict(twice("Median", 10), new) == "slower"


def test_a_slow_path_comes_and_goes_only_with_a_change_beyond_noise():
    finding = slow("Median")
    losing = sweep(finding, measurements=timed("Median", 15))
    near, far = (sweep(measurements=timed("Median", ms)) for ms in (13, 1))
    assert (compare_sweeps(losing, near).fixed, compare_sweeps(near, losing).new) == ((), ())
    assert (compare_sweeps(losing, far).fixed, compare_sweeps(far, losing).new) == ((finding,), (finding,))


def test_a_launch_bound_finding_needs_no_times():
    finding = looping("Line", rests_on_timing=True)
    assert compare_sweeps(sweep(finding), sweep(passing=[finding])).fixed == (finding,)


def test_the_table_shows_each_op_once_before_and_after(compare):
    old = [*timed("Warp", 4), *timed("Warp", 2, shape="256x256"), *timed("Line", 300, launches=2000)]
    new = [*timed("Warp", 40), *timed("Warp", 9, shape="256x256"), *timed("Line", 0.5, launches=12)]
    result = compare(sweep(measurements=old, device="cuda"), sweep(measurements=new, device="cuda"))
    assert result.status == 1
    assert "### Slower on cuda" in result.text
    assert f"| `{op('Warp')}` | 1024x1024 | 4 ms | 40 ms | 10× slower | 20 → 20 |" in result.text
    assert f"| `{op('Line')}` | 1024x1024 | 300 ms | 500 µs | 600× faster | 2,000 → 12 |" in result.text
    assert [change["op"] for change in result.file["slower"]] == [op("Warp")]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (twice("A", 10), twice("A", 25), "slower"),
        (twice("A", 10), twice("A", 19), "same"),
        (twice("A", 0.2), twice("A", 0.9), "same"),
        (twice("A", 10), twice("A", 11, 90, 95), "same"),
        (twice("A", 10, 10, 10, 10, 200), twice("A", 40), "slower"),
        (twice("A", 10), twice("A", 30, cpu_ms=30), "same"),  # The host was busy.
        (timed("A", 10), timed("A", 45), "same"),
        (timed("A", 10), timed("A", 55), "slower"),
        (timed("A", 10), timed("A", 16, cpu_ms=16, launches=40), "slower"),
        (timed("A", 10), timed("A", 16, launches=10), "same"),
        (timed("A", 10), timed("A", 99, 99), "not compared"),
        (timed("A", 10), timed("A", 0), "not compared"),
        (timed("A", 10), timed("A", 99, setup="x = other()"), "not compared"),
        (timed("A", 10), timed("A", 99, shape="batch 8"), "not compared"),
    ],
)
def test_the_noise_rule_in_both_directions(old, new, expected):
    assert verdict(old, new) == expected
    assert verdict(new, old) == expected.replace("slower", "faster")


def test_a_kernel_that_was_timed_alone_is_not_taken_for_the_op():
    assert verdict(timed("A", 10)[1:], timed("A", 900)[1:]) == "not compared"


def test_a_run_whose_launches_all_cost_more_raises_the_bar():
    old, new = sweep(measurements=twice("A", 10)), sweep(measurements=twice("A", 25))
    throttled = replace(new, run=replace(new.run, launch_cost=LaunchCost(400e-6, 26e-6, 3e-6)))
    assert compare_sweeps(old, new).times.slower
    assert not compare_sweeps(old, throttled).times.slower


def test_drift_stalls_and_outliers_in_600_ops_hide_no_real_change_and_invent_none():
    chance = random.Random(0)
    true_ms = {f"Op{number}": 10 ** chance.uniform(-2, 3) for number in range(600)}

    def cases(name, ms):
        drift = chance.uniform(1, 2.2 if ms < 1 else 1.8)
        for shape, stall in (("256x256", 1), ("batch 8", chance.choice([1, 1, 1, 2.5]))):
            spread = [20 if chance.random() < 0.03 else chance.uniform(1, 1.1) for _ in range(3)]
            yield from timed(name, *(ms * drift * stall * factor for factor in spread), shape=shape)

    def run(by_name):
        return sweep(measurements=[made for name, ms in by_name.items() for made in cases(name, ms)])

    times = compare_sweeps(run(true_ms | {"Planted": 5}), run(true_ms | {"Planted": 60})).times
    assert (times.timed_ops, [change.op for change in times.slower], times.faster) == (
        601,
        [op("Planted")],
        (),
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"chip": "Apple M4"}, "different machines (chip Test chip and Apple M4)"),
        ({"platform": "macOS-27"}, "different machines"),
        ({"machine": {"memory_bytes": "8"}}, "different machines"),
        ({"virtual": True}, "virtual GPU"),
        ({"predicted": True}, "emulated device"),
    ],
)
def test_times_from_different_machines_are_not_compared_and_it_says_so(compare, changes, words):
    old, new = sweep(SHEAR, measurements=timed("A", 1)), sweep(passing=[SHEAR], measurements=timed("A", 900))
    result = compare(old, on(new, **changes))
    assert (result.status, result.file["slower"], result.file["fixed"]) == (0, [], [SHEAR.id])
    assert words in result.text.partition("Times are not compared: ")[2]


def test_captured_text_stays_text(compare):
    nasty = bug("Shear", error="a | b @everyone #12 <img src=x> \x1b[2J\n::error::forged")
    result = compare(sweep(passing=[nasty]), on(sweep(nasty), chip="<b>@chip</b>"))
    [row] = [line for line in result.text.splitlines() if "everyone" in line]
    assert row.endswith(r"| `a ¦ b @everyone #12 <img src=x> \x1b[2J` |")
    assert result.text.count("<b>") == result.text.count("`<b>@chip</b>") == 2


def test_a_long_comparison_fits_a_comment_and_the_file_holds_all():
    many = [bug(f"Op{number}", error="語" * 300) for number in range(400)]
    comparison = compare_sweeps(
        sweep(*many[:200], passing=many[200:]), sweep(*many[200:], passing=many[:200])
    )
    text = compiled_once(None).render_within("compare", comparison=comparison)
    assert len(text.encode()) <= MAX_COMMENT_BYTES
    assert "136 more are in `compare.json`" in text
    assert len(comparison.as_file().new) == 200


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("run.json", None, "bad is not a run folder"),
        ("run.json", '{"format": 2}', "run.json has format 2"),
        ("findings.json", "[", "findings.json is damaged"),
        ("results.jsonl", "{\n{}\n", "results.jsonl, line 1 is damaged"),
        ("results.jsonl", None, "Cannot read"),
    ],
)
def test_a_bad_run_folder_is_refused_by_name(compare, tmp_path, name, text, words):
    path = save(sweep(SHEAR), tmp_path / "bad") / name
    path.unlink() if text is None else path.write_text(text)
    for result in (compare(sweep(), str(path.parent)), compare(str(path.parent), sweep())):
        assert (result.status, result.file) == (2, None)
        assert words in result.text


def test_runs_of_two_libraries_are_refused(compare):
    result = compare(sweep(), on(sweep(), library="other"))
    assert result.status == 2
    assert "kornia and the new one other" in result.text
