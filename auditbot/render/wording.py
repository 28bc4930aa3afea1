"""A finding in a few words and figures, for templates, file names and the terminal's table."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.table import Column, Table
from rich.text import Text

from auditbot.records.cases import Placement, Setting
from auditbot.records.explanations import Traced
from auditbot.records.findings import Finding, Group
from auditbot.records.runs import Environment
from auditbot.runs.order import busiest, figures_of, ranked, slowest, time_estimated, time_lost
from auditbot.terminal import console, plain, say

_TABLE_ROWS = 15
_LOG_WIDTH = 130  # A log has no width of its own.
# How a sentence names a setting, where that is not "in float16".
_PHRASES = {
    Setting.AUTOCAST: "under {}",
    Setting.STRIDED: "for a {} input",
    Setting.CHANNELS_LAST: "for a {} input",
}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-6)} µs"


def figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 or number == round(number) else f"{number:.3g}"


def variables(finding: Finding, environment: Environment | None) -> dict[str, object]:
    """Return what issues and the report say of a finding. docs/templates.md describes each."""
    op = main_op(finding)
    return {
        "finding": finding,
        "evidence": finding.evidence,
        "fault": finding.fault,
        "device": finding.device.upper(),
        "op": op,
        "name": short_name(finding),
        "function": function_name(finding),
        "area": op.split(".")[1] if op and op.count(".") > 1 else None,
        "headline": headline(finding),
        "condition": condition(finding),
        "needs_default_device": needs_default_device(finding),
        "slowest": slowest(finding),
        "busiest": busiest(finding),
        "lost": time_lost(finding),
        "estimated": time_estimated(finding),
        "check_command": check_command(finding, environment),
    }


def main_op(finding: Finding) -> str | None:
    """Return the op that the reproducer calls."""
    return finding.evidence.op if finding.evidence else next(iter(finding.subjects), None)


def short_name(finding: Finding) -> str:
    """Return the op or kernel by which a finding is known, without its module."""
    if finding.owner == "torch" and finding.aten_op:
        return finding.aten_op
    if op := main_op(finding):
        # A figure belongs to the op that was measured. An error goes by its best known op.
        if op not in finding.subjects or not figures_of(finding):
            op = min(finding.subjects, key=lambda name: (name.count("."), name != op), default=op)
        return op.rpartition(".")[2]
    return finding.aten_op or function_name(finding) or finding.id


def function_name(finding: Finding) -> str | None:
    return finding.location.rpartition(":")[2] if finding.location else None


def needs_default_device(finding: Finding) -> bool:
    """Tell whether it shows only after `torch.set_default_device`."""
    return {sighting.placement for sighting in finding.sightings} == {Placement.DEFAULT_DEVICE}


def condition(finding: Finding) -> str:
    """Return what a call needs to show a finding, such as "in float16, with zeros"; or nothing."""
    inputs = f"with {finding.fault.inputs.replace('`', '')}" if finding.fault and finding.fault.inputs else ""
    if finding.settings:
        by_phrase: dict[str, list[str]] = defaultdict(list)
        for setting in finding.settings:
            by_phrase[_PHRASES.get(setting, "in {}")].append(setting)
        phrases = (phrase.format(" or ".join(names)) for phrase, names in sorted(by_phrase.items()))
        return ", ".join(filter(None, (" or ".join(phrases), inputs)))
    return inputs or ("with a default device" if needs_default_device(finding) else "")


def check_command(finding: Finding, environment: Environment | None) -> str | None:
    op, evidence = main_op(finding), finding.evidence
    if not op or (evidence and (evidence.replay or evidence.imported or evidence.traced)):
        return None
    assumed = "emulated-mps" if finding.predicted else finding.device
    device = environment.device if environment else assumed
    settings = [word for setting in finding.settings for word in ("--setting", setting)]
    members = finding.members if isinstance(finding, Group) else ()
    sibling = finding.fault.sibling if finding.fault else None  # The finding shows only beside it.
    ops = dict.fromkeys([op, *filter(None, (*map(main_op, members), sibling))])
    return shlex.join(["auditbot", "check", *ops, "--device", device, *settings])


def headline(finding: Finding) -> str:
    """Return the one figure, or the error, that says how bad it is."""
    if finding.evidence and finding.evidence.traced:
        return next(about_traced(finding))
    if finding.evidence and (waste := finding.evidence.waste):
        gains = [gain.factor for fix in finding.evidence.fixes[:1] for gain in fix.gains[:1]]
        faster = f"; a rewrite is {figure(round(gains[0], 1))}× as fast" if gains else ""
        times = waste.size_bytes // max(waste.needed_bytes, 1)
        return f"reduces a tensor {times:,}× the size of its data{faster}"
    if finding.evidence and (upload := finding.evidence.upload):
        return f"{'keeps a' if upload.is_kept else 'computes a full-size'} tensor on the CPU, and uploads it"
    if finding.evidence and (repeats := finding.evidence.repeats):
        again = "selects with one mask" if repeats.how == "mask" else "reads one small tensor"
        return f"{again} again and again: {repeats.spare:,} spare syncs at {finding.evidence.shape}"
    if loss := time_lost(finding):
        return f"loses {duration(loss[1])} to the CPU at {loss[0]}"
    if cost := time_estimated(finding):
        cause = finding.aten_op or "launches and syncs"
        return f"an estimated {duration(cost[1])} in {cause} at {cost[0]}"
    if loss := slowest(finding):
        return f"{figure(round(loss[1], 1))}× the CPU's time at {loss[0]}"
    if growth := finding.evidence and finding.evidence.growth:
        start = f"{growth.small:,} at {growth.small_shape}"
        return f"{growth.large:,} {growth.what} at {growth.large_shape}, up from {start}"
    if count := busiest(finding):
        return f"{count[1]:,} launches and syncs at {count[0]}"
    return ": ".join(filter(None, (condition(finding), _error_in_short(finding))))


def about_traced(finding: Finding) -> Iterator[str]:
    """Yield what a program met at one line, and then what leads to its cause."""
    assert finding.evidence
    traced, stray = finding.evidence.traced, finding.evidence.stray
    assert traced
    times = f"{traced.times:,} times" if traced.times > 1 else "once"
    if finding.fault:
        yield f"{_error_in_short(finding):.160} ({times})"
    else:
        yield f"{cost(traced, predicted=finding.predicted)}, in a loop that ran {times}"
    leads = {
        "Its costliest line is": traced.busiest,
        "Your line that led there is": traced.own_line,
        "The tensor on the CPU was made at": stray.frame if stray and stray.frame != traced.frame else None,
        "It may follow from the error, or its mend, at": traced.follows,
    }
    yield from (f"{words} {frame.place}: {frame.source:.60}" for words, frame in leads.items() if frame)
    if traced.newer_torch:
        yield f"torch {traced.newer_torch} has the kernel"


def cost(line: Traced, *, predicted: bool) -> str:
    uploads = f" ({line.uploads:,} of them uploads)" if line.uploads else ""
    time = f"{'an estimated' if predicted else 'a measured'} {duration(line.seconds)}"
    return f"{time} in {line.launches:,} launches and {line.syncs:,} syncs{uploads}"


def _error_in_short(finding: Finding) -> str:
    """Reword torch's long errors, whose point comes last, where a narrow column would cut it off."""
    if finding.fault and finding.fault.fallback and finding.aten_op:
        return f"{finding.aten_op} falls back to the CPU"
    if finding.kind == "missing-op" and f"operator '{finding.aten_op}'" in (finding.error or ""):
        return f"{finding.aten_op} has no kernel"
    if finding.kind == "device-placement" and "all tensors to be on the same device" in (finding.error or ""):
        return f"tensors on two devices in {function_name(finding) or short_name(finding)}"
    if "MPS Tensor to float64" in (finding.error or ""):
        return "MPS has no float64"
    if "view size is not compatible" in (finding.error or ""):
        return "view() refuses that memory layout"
    return (finding.error or finding.aten_op or "").strip().partition("\n")[0]


def print_findings(findings: Iterable[Finding]) -> None:
    in_order = ranked(findings)
    if not in_order:
        say("No findings.")
        return
    screen = console()
    if not screen.is_terminal:
        screen.width = _LOG_WIDTH
    columns = [Column(title, no_wrap=True) for title in ("#", "Kind", "Op", "Device")]
    # The evidence gets the width that the other columns leave.
    table = Table(*columns, Column("Evidence", no_wrap=True, ratio=1), box=None, pad_edge=False, expand=True)
    for place, finding in enumerate(in_order[:_TABLE_ROWS], 1):
        table.add_row(str(place), *map(Text, _cells(finding)))
    screen.print(table, soft_wrap=False)
    merit = sum(finding.merits_issue for finding in in_order)
    shown = f"; the top {_TABLE_ROWS} are shown" if len(in_order) > _TABLE_ROWS else ""
    say(f"Findings: {len(in_order)}, of which {merit} merit{'s' * (merit == 1)} an issue{shown}.")


def _cells(finding: Finding) -> tuple[str, str, str, str]:
    others = len(finding.subjects) - 1
    name = short_name(finding)[:40] + (f" +{others}" if others > 0 and finding.owner == "library" else "")
    kind = finding.kind + (" (torch)" if finding.owner == "torch" else "")
    device = finding.device + (", predicted" if finding.predicted else "")
    return kind, one_line(name), device, one_line(headline(finding))


def one_line(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")
