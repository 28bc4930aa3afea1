"""`auditbot review`: runs the ops that a change reaches, at its base and in the checkout."""

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from auditbot.commands.checkouts import Repository
from auditbot.commands.compare import ComparisonFile
from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.changes import OUTSIDE, ChangedPart, Diff, Package
from auditbot.engine.findings import Symptom
from auditbot.engine.process import Source
from auditbot.engine.reach import Callers, Index, index_of_base, index_of_run
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.errors import InputError
from auditbot.protocol.messages import FindCalls, Probe
from auditbot.records.base import Frame
from auditbot.records.cases import Case, Setting
from auditbot.records.causes import Cause, name_now, verdict_on
from auditbot.records.changes import Place, Review, ReviewFile
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import FAIL, PASS, TRANSIENT, Reason, Verdict
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import accepted_reasons
from auditbot.runs.order import ranked
from auditbot.terminal import Progress, note, say

# A fork's own main branch is often behind, so the original's comes first.
_MAIN_BRANCHES = "upstream/HEAD upstream/main origin/HEAD origin/main main origin/master master"
_OPS_A_WORKER = 4  # in one batch
_DRAWS = 24  # seeds with which a random op must pass


def run_review(
    base: str | None, run: Path | None, request: SweepRequest, config: Config, out: Path
) -> Review:
    config = with_request(config, request)
    templates, repository = Templates(config.filing.templates), Repository.here(config.library)
    base = _main_branch(repository) if base is None else base
    commit = repository.merge_base(base, "HEAD")
    if repository.tracks(out):
        raise InputError(f"git tracks files in {out}, which a review never changes. Choose another --out.")
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        index = _index_of(run, repository, config, Path(scratch, "run")) if run else None
        if not (old_folder := repository.export(commit, Path(scratch, "base"))):
            raise InputError(f"There is no {repository.package} package at {commit[:8]}. Name a later ref.")
        if folder.is_own(out / folder.RUN):  # Keep that run whole.
            out /= "review"
        folder.prepare(out, folder.OF_REVIEW, hide_from_git=True)
        note(f"Reviewing the changes to {repository.package} since {commit[:8]}, the merge base with {base}.")
        diff = Diff(Package(old_folder, repository.package), Package(repository.folder, repository.package))
        review, top = Review(library=config.library, base=commit), repository.top
        with folder.locked(out):
            if diff.parts:
                review = _review(review, diff, top, index, config, request.budget_s)
            text = templates.render_within("review", review=review)
            _write(review, text, out)
    say(text)
    if review.new:
        note(f"The findings, with their tests and patches, are in {out}")
    return review


def _main_branch(repository: Repository) -> str:
    if name := next(filter(repository.find, _MAIN_BRANCHES.split()), None):
        return name
    raise InputError("There is no branch main or master here. Name the base, as in `auditbot review HEAD~1`.")


def _index_of(run: Path, repository: Repository, config: Config, scratch: Path) -> Index | None:
    index, commit = index_of_run(run, config.library)
    if index and commit and repository.find(commit) and (swept := repository.export(commit, scratch)):
        return replace(index, files=Package(swept, repository.package).outlines({}))
    if index:
        note(f"Note: the run in {run} is of no commit here. If its code was another, ops may be missed.")
    return index


def _write(review: Review, text: str, out: Path) -> None:
    comparison = ComparisonFile(
        new=tuple(finding.id for finding in review.new),
        fixed=tuple(finding.id for finding in review.fixed),
        unknown={finding.id: reason for finding, reason in review.undecided},
        times_not_compared="a review times nothing",
    )
    summary = ReviewFile(
        base=review.base, places=review.places, reviewed=review.reviewed, left_out=review.left_out
    )
    folder.write_findings(out, review.new)
    folder.write_fixes(out, review.new)
    folder.write_json(out / folder.COMPARISON, comparison)
    folder.write_json(out / folder.REVIEW, summary)
    folder.write_text(out / folder.REVIEW_TEXT, f"{text}\n")


def _review(
    review: Review, diff: Diff, top: Path, given: Index | None, config: Config, budget_s: float | None
) -> Review:
    with (
        _opened(diff.before.folder, config, "At the base") as old,
        _opened(diff.after.folder, old.config, "In this checkout") as new,  # on the same device
    ):
        _check_modules(old, new)
        index = index_of_base(diff.before, old, given)
        callers = Callers(index, [*old.ops.values(), *new.ops.values()], diff.before)
        added = sorted(new.ops.keys() - old.ops.keys())
        for side in (old, new):
            side.pool.set_budget(time.monotonic(), budget_s)
            side.pool.at_once, side.pool.shows_progress = max(1, len(side.pool.workers) // 2), False
        review = _compared(review, old, new, list(dict.fromkeys([*added, *callers.in_order(diff.parts)])))
    places = {f.id: place for f in review.new if (place := _place_of(f, diff, callers, top))}
    return dataclasses.replace(review, places=places, unreached=tuple(_unreached(diff, callers)))


def _opened(place: Path, config: Config, where: str) -> Side:
    """Open a side, without the ops that the config skips."""
    try:
        side = Side(config, Source(place))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    skip = config.for_library(config.library).skip
    side.ops = {name: op for name, op in side.ops.items() if not any(map(op.matches, skip))}
    return side


def _check_modules(old: Side, new: Side) -> None:
    for module, error in new.survey.broken_modules.items():
        if module not in old.survey.broken_modules:
            raise InputError(
                f"{module} cannot be imported in this checkout: {error}. Mend that, or install what it needs."
            )
        note(f"Note: {module} cannot be imported on either side, so its ops are left out: {error}")


def _former_names(old: Side, new: Side) -> dict[str, list[str]]:
    """Return, for each added op, the removed ops whose bugs it may have taken over.

    That is the op that moved there, or else any that was in its file, since it may have been renamed.
    """
    added = {name: op.aliases for name, op in new.ops.items() if name not in old.ops}
    formers = defaultdict(list)
    for name in sorted(old.ops.keys() - new.ops.keys()):
        moved_to, file = name_now(name, added), old.ops[name].location.partition(":")[0]
        in_its_file = (other for other in added if new.ops[other].location.startswith(f"{file}:"))
        for successor in [moved_to] if moved_to else in_its_file:
            formers[successor].append(name)
    return formers


def _measure(old: Side, new: Side, names: Sequence[str], formers: Mapping[str, list[str]]) -> list[str]:
    """Take the ops in order while the budget lasts, and return those that were begun.

    An op counts only once both sides have run it, so they take the same few ops at a time.
    """
    done, size = 0, _OPS_A_WORKER * new.pool.at_once
    with Progress("Comparing ops", len(names)) as progress:
        while (batch := names[done : done + size]) and time.monotonic() < new.pool.deadline:
            _measure_batch(old, new, {each for name in batch for each in (name, *formers.get(name, ()))})
            done += len(batch)
            for _ in batch:
                progress.advance()
    return list(names[:done])


def _measure_batch(old: Side, new: Side, names: set[str]) -> None:
    """Give both sides the calls of either, in one order. An edited docstring then changes no result."""
    found: dict[Side, dict[str, Measurement]] = {old: {}, new: {}}

    def find_calls(side: Side) -> None:
        ops = [op for op in side.ops.values() if op.name in names]
        side.pool.run("Finding calls", ops, lambda op, ask: found[side].update({op.name: ask(FindCalls(op))}))

    _on_both(old, new, find_calls)
    for name in found[old].keys() & found[new].keys():
        here = {call.identity(name).source for call in found[new][name].calls}
        only_at_base = (call for call in found[old][name].calls if call.identity(name).source not in here)
        calls = (*found[new][name].calls, *only_at_base)
        for side in (old, new):
            side.pool.journal.add(replace(found[side][name], calls=calls))
    _on_both(old, new, lambda side: _stages(side, names).measure())


def _on_both(old: Side, new: Side, work: Callable[[Side], None]) -> None:
    """Work on both sides at once, unless the device allows only one worker."""
    with ThreadPoolExecutor(min(2, len(new.pool.workers))) as threads:
        try:
            list(threads.map(work, (old, new)))
        except BaseException:
            old.pool.abort()
            new.pool.abort()
            raise


def _stages(side: Side, names: Collection[str]) -> SweepStages:
    return SweepStages(side, [op for op in side.ops.values() if op.name in names])


def _compared(review: Review, old: Side, new: Side, names: Sequence[str]) -> Review:
    """Run the ops on both sides, and sort what either shows into new, fixed and undecided."""
    formers, library = _former_names(old, new), new.environment.library
    begun = _measure(old, new, names, formers)
    before, after = SideResults(old, formers), SideResults(new)
    reasons: dict[str, str] = {}  # by finding, why it is not counted as new

    def is_new(symptom: Symptom) -> bool:
        """A cause that the base lacks also lists the ops in which another error hid it there."""
        at_base = before.verdict_on(symptom, after)
        return at_base == PASS or (at_base != FAIL and symptom.cause in new_causes)

    def is_undecided(symptom: Symptom) -> bool:
        why = before.verdict_on(symptom, after).unknown
        if not why or symptom.minor or symptom.cause in before.causes or symptom.cause.id(library) in new_ids:
            return False
        reasons[symptom.cause.id(library)] = f"at the base, {why}"
        return True

    def is_fixed(symptom: Symptom) -> bool:
        return symptom.cause not in not_gone and after.verdict_on(symptom, before) == PASS

    new_causes = {s.cause for s in after.symptoms if before.verdict_on(s, after) == PASS} - before.causes
    # One case that did not pass keeps the whole finding from being fixed.
    still_there = (symptom for symptom in before.symptoms if symptom.case.op in new.ops)
    not_gone = after.causes | {s.cause for s in still_there if after.verdict_on(s, before) != PASS}

    new.pool.shows_progress = True
    found = ranked(_stages(new, begun).findings(is_new, fixes=True))
    new.pool.shows_progress = False
    new_ids = {finding.id for finding in found}
    found += _stages(new, begun).findings(is_undecided, fixes=False)
    accepted = accepted_reasons(found, new.config.accepted, new.environment.torch_version)
    reasons |= {id_: f"accepted: {reason}" for id_, reason in accepted.items()}
    fixed = ranked(_stages(old, begun).findings(is_fixed, fixes=False))

    here, there = (side.pool.journal.measurements() for side in (new, old))
    cut = {m.op for m in (*here, *there) if m.code in TRANSIENT and m.step in ("catalog", "probe", "count")}
    ran = {m.op for m in here if m.on_device}
    broken = (m.case for m in here if m.case and m.code == Reason.FAILS_ON_CPU)
    on_cpu = {case.op for case in broken if after.lacks_call(case) and not before.lacks_call(case)}
    return dataclasses.replace(
        review,
        environment=new.environment,
        new=tuple(finding for finding in found if finding.id not in reasons),
        fixed=tuple(fixed),
        undecided=tuple((finding, reasons[finding.id]) for finding in found if finding.id in reasons),
        reviewed=tuple(name for name in begun if name in ran - cut),
        left_out=tuple(name for name in names if name in cut or name not in begun),
        not_called=tuple(name for name in begun if name in new.ops.keys() - ran - cut - on_cpu),
        fail_on_cpu=tuple(sorted(on_cpu)),
    )


class SideResults:
    """What one side has measured. It finds the runs that bear on a symptom, for `verdict_on` to judge."""

    def __init__(self, side: Side, formers: Mapping[str, list[str]] | None = None) -> None:
        """Only the base has `formers`: for each op that was added, the names that it may have here."""
        self._side, self._formers, self._is_base = side, formers or {}, formers is not None
        self._runs: dict[tuple[str, int], list[Measurement]] = defaultdict(list)  # by op and call
        for m in side.pool.journal.measurements():
            if m.case and not m.confirms:
                self._runs[m.op, m.case.call].append(m)
        self.symptoms = _stages(side, side.ops).symptoms()
        self.causes = {symptom.cause for symptom in self.symptoms}
        self._by_op: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in self.symptoms:
            self._by_op[symptom.case.op].append(symptom)
        self._more_draws: dict[Cause, Measurement] = {}

    def verdict_on(self, symptom: Symptom, other: "SideResults") -> Verdict:
        """Say whether this side has a symptom that the other side shows."""
        case, fault, twin = symptom.case, symptom.evidence.fault, self._twin(symptom)
        cause, inputs = _in_any_op(symptom), fault.input_name if fault else ""
        beside = [_in_any_op(each) for each in other._by_op[case.op] if each.cause != cause]
        judge = functools.partial(verdict_on, cause, inputs=inputs, beside=beside)
        if fault and twin and not (verdict := judge([twin])).unknown:
            is_drawn = case.random and case.setting == Setting.PLAIN
            return judge([self._with_more_draws(symptom)]) if verdict == PASS and is_drawn else verdict
        # Removing other work makes a loop's growth look steeper. Only more launches and syncs are new.
        if symptom.kind == "launch-bound" and self._events(symptom) >= other._events(symptom) > 0:
            return FAIL
        # Speed is judged over a whole op. A case that decides nothing also leaves it to the op's others.
        of_the_op = (each for op in (case.op, *self._formers.get(case.op, ())) for each in self._by_op[op])
        shown = [_in_any_op(each) for each in of_the_op if each.minor <= symptom.minor]
        if self._is_base and self.lacks_call(case):  # A call that did not exist had no bug.
            return judge([Measurement(op=case.op, step="catalog", outcome="pass")], shown=shown)
        hindering = [m for m in self._plain_runs(case) if not m.ran_to_its_end]
        return judge([twin] if twin else hindering, shown=shown)

    def lacks_call(self, case: Case) -> bool:
        """Tell whether the op, or that way of calling it, does not exist here."""
        codes = {m.code for m in self._plain_runs(case)}
        return case.op not in self._side.ops or codes == {Reason.FAILS_ON_CPU}

    def _plain_runs(self, case: Case) -> list[Measurement]:
        return [m for m in self._runs[case.op, case.call] if m.case and m.case.setting == Setting.PLAIN]

    def _twin(self, symptom: Symptom) -> Measurement | None:
        """Return this side's run of the symptom's case."""
        case, variant = symptom.case, attrgetter("placement", "shape", "setting")
        by_step = {m.step: m for m in self._runs[case.op, case.call] if variant(m.case) == variant(case)}
        # On the emulator, a large shape is probed only if it cannot be counted.
        return (by_step.get("probe") if symptom.evidence.fault else None) or by_step.get("count")

    def _events(self, symptom: Symptom) -> int:
        twin = self._twin(symptom)
        return twin.counts.events if twin and twin.counts else 0

    def _with_more_draws(self, symptom: Symptom) -> Measurement:
        """An edit that draws one more random number sends each seed down another path, so try many."""
        if symptom.cause not in self._more_draws:
            with self._side.pool.using_the_reserve():
                job, deadline = Probe(symptom.case, _DRAWS), self._side.pool.deadline
                self._more_draws[symptom.cause] = self._side.run(job, deadline)
        return self._more_draws[symptom.cause]


def _in_any_op(symptom: Symptom) -> Cause:
    """Return its cause without the op's name, which may differ between the sides."""
    return dataclasses.replace(symptom.cause, ops=frozenset())


def _unreached(diff: Diff, callers: Callers) -> Iterator[str]:
    """Yield the edited functions and files that no op runs. A new function has a caller that changed too."""
    reached_files = {change.file for change in diff.parts if callers.of(change)}
    edited_files = diff.before.files.keys() & diff.after.files.keys()
    for change in diff.parts:
        if change.name == OUTSIDE and change.file in edited_files - reached_files:
            yield change.file
        elif not callers.of(change) and diff.before.has_function(change) and diff.after.has_function(change):
            yield change.function


def _place_of(finding: Finding, diff: Diff, callers: Callers, top: Path) -> Place | None:
    """Return the changed line to blame: in a function that was running, or else one that the op reaches."""
    frames, op = _frames(finding), finding.evidence.op if finding.evidence else ""
    running = [frame.function for frame in frames] + [finding.culprit]

    def distance(change: ChangedPart) -> tuple[int, bool, bool]:
        position = running.index(change.function) if change.function in running else len(running)
        return position, op not in callers.of(change), change.name == OUTSIDE

    for change in sorted(diff.parts, key=distance):
        if lines := diff.lines_of(change):
            wanted = next((frame.line for frame in frames if frame.function == change.function), 0)
            file = (diff.after.folder / change.file).relative_to(top)
            return Place(file.as_posix(), min(lines, key=lambda line: abs(line - wanted)))
    return None


def _frames(finding: Finding) -> list[Frame]:
    """Return the lines that took part, the most to blame first."""
    if not (evidence := finding.evidence):
        return []
    fault, causes = evidence.fault, (evidence.stray, evidence.waste, evidence.upload, evidence.suspect)
    frames = [cause.frame for cause in causes if cause]
    if fault:
        frames += filter(None, (fault.culprit, *reversed(fault.frames)))
    frames += [line.frame for at in evidence.figures[::-1] if at.counts for line in at.counts.lines[:1]]
    return frames
