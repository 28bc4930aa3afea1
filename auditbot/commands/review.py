"""`auditbot review`: runs the ops that a change reaches, at its base and in the checkout."""

import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from msgspec.structs import replace

from auditbot.commands.checkouts import Repository, for_workers
from auditbot.commands.compare import ComparisonFile
from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine import sides as engine_sides
from auditbot.engine.changes import OUTSIDE, ChangedPart, Package
from auditbot.engine.findings import Symptom, by_cause
from auditbot.engine.pool import Ask, Journal, Pool
from auditbot.engine.process import Source
from auditbot.engine.reach import Callers, Index, index_of_run, read_cached, up_to_date, write_cached
from auditbot.engine.sweep import SweepStages
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import FindCalls, Probe, Surveyed
from auditbot.records.base import Frame, Step, error_gist
from auditbot.records.cases import Case, Op, Setting
from auditbot.records.changes import Place, Review, ReviewFile
from auditbot.records.findings import Finding
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement
from auditbot.records.runs import Environment
from auditbot.records.verdicts import TRANSIENT, Reason
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import accepted_reasons
from auditbot.runs.order import ranked
from auditbot.terminal import Progress, note, say

# A fork's own main branch is often behind, so the original's comes first.
_MAIN_BRANCHES = (
    "upstream/HEAD",
    "upstream/main",
    "origin/HEAD",
    "origin/main",
    "main",
    "origin/master",
    "master",
)


def run_review(
    base: str | None, run: Path | None, request: SweepRequest, config: Config, out: Path
) -> Review:
    config = with_request(config, request)
    templates, repository = Templates(config.filing.templates), Repository.here(config.library)
    base = _main_branch(repository) if base is None else base
    commit = repository.merge_base(base, "HEAD")
    if repository.tracks(out):
        raise InputError(
            f"git tracks files in {out}, and a review never changes those. Choose another --out."
        )
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        index = _index_of(run, repository, config, Path(scratch, "run")) if run else None
        if not (old_folder := repository.export(commit, Path(scratch, "base"))):
            raise InputError(f"There is no {repository.package} package at {commit[:8]}. Name a later ref.")
        if folder.is_own(out / folder.RUN):  # That run stays whole.
            out /= "review"
        folder.prepare(out, folder.OF_REVIEW, hide_from_git=True)
        note(f"Reviewing the changes to {repository.package} since {commit[:8]}, the merge base with {base}.")
        with folder.locked(out):
            review = _review(repository, commit, old_folder, index, config, request.budget_s)
            text = templates.render_within("review", review=review)
            _write(review, text, out)
    say(text)
    if review.new:
        note(f"The findings, with their tests and patches, are in {out}")
    return review


def _main_branch(repository: Repository) -> str:
    if name := next(filter(repository.find, _MAIN_BRANCHES), None):
        return name
    raise InputError(
        "This checkout has no branch main or master. Name the base, as in `auditbot review HEAD~1`."
    )


def _index_of(run: Path, repository: Repository, config: Config, scratch: Path) -> Index | None:
    index, commit = index_of_run(run, config.library)
    if index and commit and repository.find(commit) and (swept := repository.export(commit, scratch)):
        return replace(index, files=Package(swept, repository.package).outlines({}))
    if index:
        note(f"Note: the run in {run} is of no commit here. If its code was another, ops may be missed.")
    return index


def _review(
    repository: Repository,
    commit: str,
    old_folder: Path,
    given: Index | None,
    config: Config,
    budget_s: float | None,
) -> Review:
    before, after = (Package(place, repository.package) for place in (old_folder, repository.folder))
    review = Review(library=config.library, base=commit)
    if not (changed := after.changes_since(before)):
        return review
    with opened_sides(old_folder, repository.folder, config) as (old, new):
        cached = given or read_cached(config)
        index = up_to_date(cached, before, list(old.ops.values()), old.pool)
        if not given and index != cached:
            write_cached(index, config)
        callers = Callers(index, [*old.ops.values(), *new.ops.values()], before)
        names = list(dict.fromkeys([*sorted(new.ops.keys() - old.ops.keys()), *callers.in_order(changed)]))
        for side in (old, new):
            side.pool.set_budget(time.monotonic(), budget_s)
            side.pool.shows_progress = False
        review = compared(review, old, new, names, config)
    top = repository.folder.relative_to(repository.top)
    places = {f.id: place_of(f, changed, callers, before, after, top) for f in review.new}
    return dataclasses.replace(
        review,
        places={id_: place for id_, place in places.items() if place},
        unreached=tuple(_unreached(changed, callers, before, after)),
    )


def _unreached(
    changed: Sequence[ChangedPart], callers: Callers, before: Package, after: Package
) -> Iterator[str]:
    """Yield the edited functions and files that no op runs. A new function has a caller that changed too."""
    reached_files = {change.file for change in changed if callers.of(change)}
    for change in changed:
        if change.name == OUTSIDE and change.file in before.files.keys() & after.files.keys() - reached_files:
            yield change.file
        elif not callers.of(change) and all(side.has_function(change) for side in (before, after)):
            yield change.function


def _write(review: Review, text: str, out: Path) -> None:
    comparison = ComparisonFile(
        new=tuple(finding.id for finding in review.new),
        fixed=tuple(finding.id for finding in review.fixed),
        unknown={finding.id: reason for finding, reason in review.undecided},
        slower=(),
        faster=(),
        timed_ops=0,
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


_OPS_A_WORKER = 4  # in one batch
_NAMES = ("at the base", "in this checkout")

T = TypeVar("T")


class Side:
    """One copy of the library, with its workers."""

    def __init__(self, ops: Iterable[Op], environment: Environment, pool: Pool) -> None:
        self.ops, self.environment, self.pool = {op.name: op for op in ops}, environment, pool

    def stages(self, names: Iterable[str]) -> SweepStages:
        ops = [self.ops[name] for name in names if name in self.ops]
        return SweepStages(ops, self.environment, self.pool, self.pool.workers[0].config)

    def find_calls(self, names: Iterable[str]) -> dict[str, Measurement]:
        found: dict[str, Measurement] = {}
        ops = [self.ops[name] for name in names if name in self.ops]
        self.pool.run("Finding calls", ops, lambda op, ask: found.update({op.name: ask(FindCalls(op))}))
        return found


@contextmanager
def opened_sides(old: Path, new: Path, config: Config) -> Iterator[tuple[Side, Side]]:
    """Each path holds a copy of the library."""
    with for_workers(), ExitStack() as stack:
        opened = [
            stack.enter_context(_opened(config, *pair)) for pair in zip((old, new), _NAMES, strict=True)
        ]
        workers, surveys = [side.worker for side in opened], [side.survey for side in opened]
        if len({survey.environment.device for survey in surveys}) > 1:
            raise AuditError("The two sides chose different devices. Name one with --device.")
        _check_modules(*surveys)
        skip, sides = config.for_library(config.library).skip, []
        for worker, survey in zip(workers, surveys, strict=True):
            pool = stack.enter_context(closing(Pool(worker, Journal(None))))
            pool.at_once = max(1, len(pool.workers) // 2)
            sides.append(
                Side((op for op in survey.ops if not any(map(op.matches, skip))), survey.environment, pool)
            )
        yield sides[0], sides[1]


def _opened(config: Config, place: Path, name: str) -> engine_sides.Side:
    try:
        return engine_sides.Side(config, Source(place))
    except InputError as error:
        if not (
            cause := re.match(r"Cannot import the library \S+ (.*)\. Check the name", str(error), re.DOTALL)
        ):
            raise
        raise InputError(
            f"{config.library} cannot be imported {name}: {cause[1]}. "
            "Mend that, install what it needs, or choose another base."
        ) from None


def _check_modules(old: Surveyed, new: Surveyed) -> None:
    for module, error in new.broken_modules.items():
        if module not in old.broken_modules:
            raise InputError(
                f"{module} cannot be imported in this checkout: {error}. Mend that, or install what it needs."
            )
        note(f"Note: {module} cannot be imported on either side, so its ops are left out: {error}")


def former_names(old: Side, new: Side) -> dict[str, list[str]]:
    """Return for each added op the vanished ones that it may be, since ops are renamed and moved."""

    def marks(op: Op) -> set[str]:
        return {
            op.name,
            *op.aliases,
            op.definition,
            op.name.rpartition(".")[2],
            op.location.partition(":")[0],
        }

    vanished = [op for name, op in old.ops.items() if name not in new.ops]
    added = (op for name, op in new.ops.items() if name not in old.ops)
    return {op.name: [other.name for other in vanished if marks(op) & marks(other)] for op in added}


def measure_both(old: Side, new: Side, names: Sequence[str]) -> list[str]:
    """Take the ops in order while the budget lasts, and return those that were begun.

    An op counts only once both sides have run it, so they keep in step, a few ops at a time.
    """
    formers = former_names(old, new)
    done, size = 0, _OPS_A_WORKER * new.pool.at_once
    with Progress("Comparing ops", len(names)) as progress:
        while (batch := names[done : done + size]) and time.monotonic() < new.pool.deadline:
            with_formers = (each for name in batch for each in (name, *formers.get(name, ())))
            _measure_batch(old, new, list(dict.fromkeys(with_formers)))
            done += len(batch)
            for _ in batch:
                progress.advance()
    return list(names[:done])


def _on_both(old: Side, new: Side, work: Callable[[Side], T]) -> list[T]:
    """Work on both sides at once, unless the device allows only one worker."""
    with ThreadPoolExecutor(min(2, len(new.pool.workers))) as threads:
        try:
            return list(threads.map(work, (old, new)))
        except BaseException:
            old.pool.abort()
            new.pool.abort()
            raise


def _measure_batch(old: Side, new: Side, names: Sequence[str]) -> None:
    """Give both sides the calls of either, in one order. An edited docstring then changes no result."""
    there, here = _on_both(old, new, lambda side: side.find_calls(names))
    for name in here.keys() & there.keys():
        offered = {call.identity(name).source for call in here[name].calls}
        calls = (*here[name].calls, *(c for c in there[name].calls if c.identity(name).source not in offered))
        for side, found in ((new, here[name]), (old, there[name])):
            side.pool.journal.add(replace(found, calls=calls))
    _on_both(old, new, lambda side: side.stages(names).measure())


_DRAWS = 24


def compared(review: Review, old: Side, new: Side, names: Sequence[str], config: Config) -> Review:
    begun = measure_both(old, new, names)
    formers = former_names(old, new)
    at_the_base = list(
        dict.fromkeys([*begun, *(former for name in begun for former in formers.get(name, ()))])
    )
    before, after = Witness(old, at_the_base, formers), Witness(new, begun, {})
    hidden: dict[tuple[str, str], str] = {}

    def is_new(symptom: Symptom) -> bool:
        return not before.shows(symptom, after) and (
            before.passes(symptom) or before.lacks_call(symptom.case)
        )

    def was_hidden(symptom: Symptom) -> bool:
        if before.shows(symptom, after) or is_new(symptom) or before.has_cause(symptom) or symptom.minor:
            return False
        hidden[symptom.culprit, symptom.kind] = before.why_not_run(symptom)
        return True

    def is_fixed(symptom: Symptom) -> bool:
        return after.passes(symptom) and not after.shows(symptom, before) and not after.has_cause(symptom)

    before.try_more_draws(filter(is_new, after.symptoms))
    after.try_more_draws(filter(is_fixed, before.symptoms))
    new_causes = {_cause(s) for s in after.symptoms if is_new(s) and not before.has_cause(s)}

    def is_of_a_new_finding(symptom: Symptom) -> bool:
        """A new cause also lists the ops that had another error at the base."""
        return is_new(symptom) or (_cause(symptom) in new_causes and not before.shows(symptom, after))

    new.pool.shows_progress = True
    found = ranked(new.stages(begun).findings(is_of_a_new_finding, fixes=True))
    new.pool.shows_progress = False
    ids = {finding.id for finding in found}
    revealed = [f for f in new.stages(begun).findings(was_hidden, fixes=False) if f.id not in ids]
    fixed = ranked(old.stages(begun).findings(is_fixed, fixes=False))
    accepted = accepted_reasons([*found, *revealed], config.accepted, new.environment.torch_version)
    reasons = {f.id: f"at the base, {hidden[f.culprit or '', f.kind]}" for f in revealed}
    reasons |= {id_: f"accepted: {reason}" for id_, reason in accepted.items()}
    here, there = (side.pool.journal.measurements() for side in (new, old))
    cut = {m.op for m in (*here, *there) if m.code in TRANSIENT and m.step in ("catalog", "probe", "count")}
    ran = {m.op for m in here if m.on_device}
    broken = (
        m.case for m in here if m.case and m.case.setting == Setting.PLAIN and m.code == Reason.FAILS_ON_CPU
    )
    on_cpu = {case.op for case in broken if after.lacks_call(case) and not before.lacks_call(case)}
    return dataclasses.replace(
        review,
        environment=new.environment,
        new=tuple(finding for finding in found if finding.id not in reasons),
        fixed=tuple(fixed),
        undecided=tuple((f, reasons[f.id]) for f in (*found, *revealed) if f.id in reasons),
        reviewed=tuple(name for name in begun if name in ran - cut),
        left_out=tuple(name for name in names if name in cut or name not in begun),
        not_called=tuple(name for name in begun if name in new.ops.keys() - ran - cut - on_cpu),
        fail_on_cpu=tuple(sorted(on_cpu)),
    )


class Witness:
    """What one side says about the symptoms of the other."""

    def __init__(self, side: Side, names: Sequence[str], formers: Mapping[str, list[str]]) -> None:
        self._ops, self._pool, self._formers = side.ops, side.pool, formers
        first_runs = (m for m in side.pool.journal.measurements() if not m.confirms)
        self._runs = {(_key(m.case), m.step): m for m in first_runs if m.case}
        self._calls: dict[tuple[str, int], list[Measurement]] = defaultdict(list)
        for m in self._runs.values():
            if m.case and m.case.setting == Setting.PLAIN:
                self._calls[m.op, m.case.call].append(m)
        self.symptoms = side.stages(names).symptoms()
        self._causes = set(map(_cause, self.symptoms))
        self._by_op: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in self.symptoms:
            self._by_op[symptom.case.op].append(symptom)
        self._by_chance: set[tuple[str, ...]] = set()  # causes that only further draws showed here

    def try_more_draws(self, symptoms: Iterable[Symptom]) -> None:
        """An edit that draws one more random number sends each seed down another path."""

        def try_one(cause: list[Symptom], ask: Ask) -> None:
            fault = cause[0].evidence.fault
            if fault and any(_is_like(fault, other) for other in ask(Probe(cause[0].case, _DRAWS)).faults):
                self._by_chance.add(_cause(cause[0]))

        drawn = (s for s in symptoms if s.case.random and s.case.setting == Setting.PLAIN and self.passes(s))
        with self._pool.using_the_reserve():
            self._pool.run("Trying more draws", by_cause(drawn), try_one)

    def has_cause(self, symptom: Symptom) -> bool:
        return _cause(symptom) in self._causes

    def shows(self, symptom: Symptom, source: "Witness") -> bool:
        """Tell whether it has a symptom of `source` too, even if the code that is to blame has moved."""
        fault, twin, op = symptom.evidence.fault, self._twin(symptom), symptom.case.op
        if fault and twin and any(_is_like(fault, other) for other in twin.faults):
            return True
        if fault and self.passes(symptom):
            return symptom.case.random and _cause(symptom) in self._by_chance
        # Removing other work makes a loop's growth look steeper. Only more launches and syncs are news.
        if symptom.kind == "launch-bound" and self._events(symptom) >= source._events(symptom) > 0:
            return True
        # A culprit that both sides have beside this one has not moved here.
        others = {each.culprit for each in source._by_op[op]} - {symptom.culprit}
        return any(
            (each.kind, each.family) == (symptom.kind, symptom.family)
            and each.minor <= symptom.minor
            and each.culprit not in others
            for name in (op, *self._formers.get(op, ()))
            for each in self._by_op[name]
        )

    def passes(self, symptom: Symptom) -> bool:
        """Tell whether the symptom's case ran here as far as it must to show it."""
        fault, twin = symptom.evidence.fault, self._twin(symptom)
        needs_values = fault is not None and fault.difference is not None
        return twin is not None and twin.ran_to_its_end and not (needs_values and twin.outcome == "unknown")

    def lacks_call(self, case: Case) -> bool:
        """Tell whether the op, or that way of calling it, does not exist here."""
        plain = self._calls[case.op, case.call]
        return case.op not in self._ops or (bool(plain) and all(m.code == Reason.FAILS_ON_CPU for m in plain))

    def why_not_run(self, symptom: Symptom) -> str:
        case = symptom.case
        for m in filter(None, (self._twin(symptom), *self._calls[case.op, case.call])):
            if not m.ran_to_its_end:
                return m.reason or "another error ends the call first"
        return "the case was not judged"

    def _events(self, symptom: Symptom) -> int:
        twin = self._twin(symptom)
        return twin.counts.events if twin and twin.counts else 0

    def _twin(self, symptom: Symptom) -> Measurement | None:
        # On the emulator, a large shape is probed only if it cannot be counted.
        steps: tuple[Step, ...] = ("probe", "count") if symptom.evidence.fault else ("count",)
        return next(filter(None, (self._runs.get((_key(symptom.case), step)) for step in steps)), None)


def _key(case: Case) -> tuple[object, ...]:
    return case.op, case.call, case.placement, case.shape, case.setting


def _cause(symptom: Symptom) -> tuple[str, ...]:
    return symptom.kind, symptom.owner, symptom.culprit, symptom.family


def _is_like(fault: Fault, other: Fault) -> bool:
    is_as_bad = bool(fault.minor) or other.minor in (None, NO_SIBLING)
    culprits = {each.culprit and each.culprit.function for each in (fault, other)}
    has_same_cause = len(culprits) == 1 or error_gist(fault.error) == error_gist(other.error)
    return fault.kind == other.kind and is_as_bad and has_same_cause


def place_of(
    finding: Finding,
    changed: Sequence[ChangedPart],
    callers: Callers,
    before: Package,
    after: Package,
    top: Path,
) -> Place | None:
    """Prefer a changed function that was running, then one that the op reaches. `top` holds the package."""
    frames, op = _frames(finding), finding.evidence.op if finding.evidence else ""
    running = [frame.function for frame in frames] + [finding.culprit]

    def distance(change: ChangedPart) -> tuple[int, bool, bool]:
        position = running.index(change.function) if change.function in running else len(running)
        return position, op not in callers.of(change), change.name == OUTSIDE

    for change in sorted(changed, key=distance):
        if lines := after.changed_lines(change, before):
            wanted = next((frame.line for frame in frames if frame.function == change.function), 0)
            return Place((top / change.file).as_posix(), min(lines, key=lambda line: abs(line - wanted)))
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
