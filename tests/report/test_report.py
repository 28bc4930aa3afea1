import functools
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from auditbot.errors import AuditError, InputError
from auditbot.records.measurements import Fault, Measurement, Timing
from auditbot.records.replays import ReplayTotals, Tally
from auditbot.records.runs import OpTotals
from auditbot.records.verdicts import ABOUT_VALUES, Reason
from auditbot.render.report import growth_chart, op_rows, render_report, time_chart
from auditbot.render.templates import Templates
from auditbot.runs.audit import Audit
from tests.report import samples
from tests.support.github import sweeps

TEMPLATES = Templates()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self._pieces = source, [], []
        self.feed(re.sub(r"<(style|script)>.*?</\1>", "", source, flags=re.DOTALL))
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))
        self._pieces += [" "] * (tag in ("td", "dd"))

    def handle_data(self, data):
        self._pieces.append(data)


def page_of(sweep):
    return Page(render_report(Audit.from_sweep(sweep), TEMPLATES))


def saved(story):
    return Page((story.out / "report.html").read_text())


def rows_of(sweep):
    return {row.name.rpartition(".")[2]: row for row in op_rows(sweep, Audit.from_sweep(sweep).findings)}


def test_the_answer_comes_first_and_is_ranked():
    text = page_of(samples.run()).text
    answer = [
        "1 broken in 1 op",
        "2 slow in 2 ops",
        "Not triaged",
        "1 Shear",
        "2 Pool",
        "3 Loop",
        "Every op 8",
    ]
    assert sorted(answer, key=text.index) == answer


def test_a_slow_finding_shows_where_the_time_goes_and_its_fix():
    text = page_of(samples.run()).text
    assert "aten::mean ops.py:42 40 ms 80%" in text
    assert "Launches, syncs and Python 8 ms 16%" in text
    assert "On MPS 50 ms → 5 ms at 1024x1024: 10× as fast" in text
    assert "On the CPU 10 ms → 20 ms at 1024x1024: 2× slower" in text
    assert "launch floor, 270 µs" in text


def test_predicted_is_never_shown_as_measured_nor_cuda_as_mps():
    predicted = page_of(samples.run(device="emulated-mps"))
    assert "Predicted, not seen on a GPU" in predicted.text
    assert predicted.source.count('class="finding predicted"') == 5
    assert "tag measured" not in predicted.source
    assert not re.search(r"(Time on|On|against) MPS(?! \(predicted\))", predicted.text)
    cuda = page_of(sweeps.sweep(samples.explained("Pool"), device="cuda"))
    assert "tag measured" in cuda.source
    assert not re.search("predicted|MPS", cuda.text)


def test_each_op_has_its_standing_and_reason():
    sweep = samples.run()
    more = (
        samples.measured("Flaky", "base", 1, outcome="fail", faults=(Fault(kind="crash", error="x"),)),
        replace(
            samples.measured("Healthy", "1024x1024", 1), outcome="unknown", reason="too big", counts=None
        ),
    )
    rows = rows_of(replace(sweep, measurements=sweep.measurements + more))
    statuses = [rows[name].status for name in ("Shear", "Loop", "Chatty", "Flaky", "Healthy", "load")]
    assert statuses == ["broken", "slow", "minor", "unknown", "passed", "skipped"]
    assert (rows["load"].reason, rows["Healthy"].gaps) == ("reads or writes files", ["1024x1024: too big"])


@pytest.mark.parametrize("code", [*ABOUT_VALUES, Reason.OUT_OF_MEMORY])
def test_an_op_whose_values_were_not_compared_has_not_passed(code):
    measurements = [
        samples.probed("Op", "unknown", code=code, reason="why"),
        samples.measured("Op", "base", 1),
    ]
    row = rows_of(sweeps.sweep(measurements=measurements))["Op"]
    assert (row.status, row.reason) == ("unknown", "why")


def test_an_op_has_the_confirmed_time_and_never_that_of_a_kernel_alone():
    confirmed = samples.measured("Op", "256x256", 1, 1.0, 2.0, confirms=True)
    alone = samples.measured("Op", "256x256", 1, 1.0, 9.0, confirms=True)
    alone = replace(alone, case=replace(alone.case, placement="kernel"))
    first = samples.measured("Op", "256x256", 1, 1.0, 3.0)
    (at,) = rows_of(sweeps.sweep(measurements=[confirmed, alone, first]))["Op"].figures
    assert at.timing.ratio == 2


def test_the_charts_hold_each_op_and_shape():
    rows = list(rows_of(samples.run()).values())
    times = time_chart(rows, launch_floor_s=2e-5)
    assert len(times.points) == 5
    assert [(point.op, round(point.excess, 3)) for point in times.leaders] == [
        (sweeps.op("Loop"), 0.08),
        (sweeps.op("Pool"), 0.04),
    ]
    assert (times.percent(1e-5), times.percent(1e-2), times.percent(10)) == (0, 50, 100)
    assert [(p.x, p.y, p.flagged) for p in growth_chart(rows).points] == [(11, 11, False), (100, 800, True)]


def test_the_largest_losses_are_ranked_by_the_time_lost_net_of_the_launch_floor():
    def timed(name, shape, cpu_ms, device_ms):
        measured = samples.measured(name, shape, 1, cpu_ms / 1000, device_ms / 1000)
        return replace(measured, timing=replace(measured.timing, floor=3e-4))

    measurements = [
        *(timed(f"Small{number}", "base", 0.3, 1.2) for number in range(8)),
        timed("Heavy", "256x256", 1, 9),
        timed("Heavy", "1024x1024", 200, 387.3),
        timed("QuickOnTheCpu", "base", 0.1, 20.4),
    ]
    listed = page_of(sweeps.sweep(measurements=measurements)).text.partition("The largest losses")[2]
    assert re.match(r" to the CPU 187 ms ?Heavy .{,20} at 1024x1024 20 ms ?QuickOnTheCpu .*? 600 µs", listed)
    only_the_floor = sweeps.sweep(measurements=[timed("Tiny", "base", 0.01, 0.3)])
    assert "The largest losses" not in page_of(only_the_floor).text


def test_replayed_calls_and_timings_without_samples_are_no_trouble():
    timings = (Timing((1e-3,), (4e-3,), 1.0, "slower"), Timing((), (0.0,), 0.0, "unclear"), None)
    replayed = [Measurement(op="aten::sum", step="replay", outcome="pass", timing=t) for t in timings]
    assert "MPS loses at 1 of 1." in page_of(sweeps.sweep(measurements=replayed)).text


def test_a_replay_counts_calls_and_claims_nothing_about_speed():
    sweep = sweeps.sweep(sweeps.missing_kernel())
    totals = ReplayTotals(partial=False, tally=Tally(tests=3), signatures=1200, overloads=1, float64=0)
    text = page_of(replace(sweep, run=replace(sweep.run, ops=OpTotals(0, 0, 0), replay=totals))).text
    assert "1,200 distinct calls from 3 tests" in text
    assert not re.search("slow|public", text)


@functools.cache
def elements_with(text):
    page = page_of(samples.run(text))
    page.source.encode()
    return [tag for tag in page.tags if tag not in [("code", []), ("wbr", []), ("span", ["class"])]]


PIECES = ["<", ">", "&", '"', "'", "`", "</script>", "<img src=x ", "<!--", "\ud800", ".", "\n", " ", "x"]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join))
def test_no_text_adds_an_element_or_an_attribute(text):
    assert elements_with(text) == elements_with("plain")


def test_triage_adds_what_the_bot_does_about_each_finding(story):
    shear = sweeps.bug("Shear")
    story.triage(story.measure(shear), dry_run=True)
    assert "in a dry run that sent nothing: file an issue 1" in saved(story).text
    story.sweep(shear)
    assert "The bot's plan: file an issue 1" in saved(story).text
    story.sweeps(3, passing=[shear])
    assert "close its issue device-placement Shear" in saved(story).text
    assert f'/issues/{story.issue.number}"' in saved(story).source


def test_a_broken_runner_still_leaves_a_report(story):
    story.configure(broken_min_ops=2)
    with pytest.raises(AuditError):
        story.sweep(sweeps.bug("A", "B", "C"))
    assert "Nothing is sent. The runner looks broken" in saved(story).text


def test_findings_alone_give_a_report_without_a_run(story):
    path = story.folder / "given.json"
    bare = {"id": "a", "kind": "slow-path", "owner": "library", "device": "cuda", "subjects": []}
    path.write_text(json.dumps({"findings": [bare]}))
    story.triage(findings=path, dry_run=True)
    assert "1 slow" in saved(story).text
    assert "Every op" not in saved(story).text


def test_a_users_template_replaces_a_part_and_a_broken_one_is_refused_first(story):
    mine = story.folder / "mine"
    mine.mkdir()
    story.configure(templates="mine")
    (mine / "report.css.j2").write_text("body { color: teal }")
    story.triage(story.measure(), dry_run=True)
    assert "<style>body { color: teal }</style>" in saved(story).source
    (mine / "report.css.j2").write_text("\n{{ colour }}")
    with pytest.raises(InputError, match=r"report.css.j2, line 2.*colour"):
        story.sweep(sweeps.bug("Shear"))
    assert not story.github.log
