"""`auditbot review`: runs the ops that a change reaches, at its base and in the checkout."""

import dataclasses
import time
from pathlib import Path

from auditbot.commands.checkouts import Repository
from auditbot.commands.compare import ComparisonFile
from auditbot.commands.review.edits import Edits
from auditbot.commands.review.findings import with_findings
from auditbot.commands.review.runs import BothSides
from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.changes import Diff, Package
from auditbot.engine.process import Source
from auditbot.engine.reach import Reaches
from auditbot.engine.recording import check_paths
from auditbot.engine.sides import Side
from auditbot.errors import AuditError, InputError
from auditbot.records.changes import Review, ReviewFile
from auditbot.records.runs import LIKE_A_SCRIPT
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.terminal import note, say

# A fork's own main branch is often behind, so the original's comes first.
_MAIN_BRANCHES = "upstream/HEAD upstream/main origin/HEAD origin/main main origin/master master"


class ReviewComparisonFile(ComparisonFile, kw_only=True):
    """The `compare.json` of a review. Each of these has sorted names of ops."""

    changed: tuple[str, ...]
    broken: tuple[str, ...]
    unchecked: tuple[str, ...]


def run_review(
    base: str | None, run: Path | None, request: SweepRequest, config: Config, out: Path
) -> Review:
    config = with_request(config, request)
    check_paths(config)
    templates, repository = Templates(config.filing.templates), Repository.here(config.library)
    base = _main_branch(repository) if base is None else base
    commit = repository.merge_base(base, "HEAD")
    if repository.tracks(out):
        raise InputError(f"git tracks files in {out}, which a review never changes. Choose another --out.")
    seen = _reaches_of_run(run, config.library) if run else {}
    with repository.exported(commit) as old_folder:
        if folder.is_own(out / folder.RUN):  # Keep that run whole.
            out /= "review"
        folder.prepare(out, folder.OF_REVIEW, hide_from_git=True)
        note(f"Reviewing the changes to {repository.package} since {commit[:8]}, the merge base with {base}.")
        before, after = (Package(place, repository.package) for place in (old_folder, repository.folder))
        diff = Diff(before, after, repository.changed_submodules(commit))
        review = Review(library=config.library, base=commit)
        with folder.locked(out):
            if diff.parts:
                review = _review(review, diff, repository.prefix, seen, config, request.budget_s)
            text = templates.render_within("review", review=review)
            _write(review, text, out)
    say(text)
    if review.new:
        note(f"The findings, with their tests and patches, are in {out}")
    return review


def exit_status(review: Review) -> int:
    """A failure outranks an edit that was not compared, which is raised."""
    if review.new or review.broken:
        return 1
    if review.uncompared:
        raise AuditError(
            f"No op was compared for {', '.join(review.uncompared[:3])}. "
            'The report says why, under "Not checked".'
        )
    return 0


def _main_branch(repository: Repository) -> str:
    if name := next(filter(repository.find, _MAIN_BRANCHES.split()), None):
        return name
    raise InputError("There is no branch main or master here. Name the base, as in `auditbot review HEAD~1`.")


def _reaches_of_run(run: Path, library: str) -> Reaches:
    on = folder.read_run(run).environment
    if on.library != library:
        raise InputError(
            f"The run in {run} is of {on.library}, not of {library}. Give --run a sweep of {library}, "
            "name the library with --library, or leave --run out."
        )
    reaches = {m.op: m.reaches for m in folder.read_journal(run) if m.reaches}
    if not reaches:
        note(f"Note: the run in {run} does not say which functions its ops reach, so it is not used.")
    return reaches


def _write(review: Review, text: str, out: Path) -> None:
    comparison = ReviewComparisonFile(
        new=tuple(finding.id for finding in review.new),
        fixed=tuple(finding.id for finding in review.fixed),
        unknown={finding.id: reason for finding, reason in review.undecided},
        times_not_compared="a review times nothing",
        changed=tuple(sorted({change.op for change in review.changed})),
        broken=tuple(sorted({change.op for change in review.broken})),
        unchecked=tuple(sorted({*review.left_out, *review.unchecked})),
    )
    summary = ReviewFile(
        base=review.base,
        places=review.places,
        reviewed=review.reviewed,
        left_out=review.left_out,
        broken={change.op: change.compared.error for change in review.broken},
        not_run=review.not_run,
        uncompared=review.uncompared,
    )
    folder.write_findings(out, review.new)
    folder.write_fixes(out, review.new)
    folder.write_json(out / folder.COMPARISON, comparison)
    folder.write_json(out / folder.REVIEW, summary)
    folder.write_text(out / folder.REVIEW_TEXT, f"{text}\n")


def _review(
    review: Review, diff: Diff, prefix: str, seen: Reaches, config: Config, budget_s: float | None
) -> Review:
    with (
        _opened(Source(diff.before.folder, prefix=prefix), config, "At the base") as old,
        # It takes the device that the base chose.
        _opened(Source(diff.after.folder, prefix=prefix), old.config, "In this checkout") as new,
    ):
        _check_modules(old, new)
        edits = Edits(diff, [*old.ops.values(), *new.ops.values()], seen, prefix)
        new.pool.set_budget(time.monotonic(), budget_s)
        new.record(new.ops.values())
        old.recorded = new.recorded
        for text in new.recorded.notes:
            note(f"Note: {text}")
        for side in (old, new):
            side.pool.set_budget(time.monotonic(), budget_s)
            side.pool.at_once, side.pool.shows_progress = max(1, len(side.pool.workers) // 2), False
        sides = BothSides(old, new, edits)
        sides.run()
        review = with_findings(_with_results(review, sides), sides)
    places = {finding.id: edits.place_of_finding(finding) for finding in review.new}
    places |= {change.op: edits.place_of(change.op, change.compared.frames[::-1]) for change in review.broken}
    return dataclasses.replace(review, places={name: place for name, place in places.items() if place})


def _with_results(review: Review, sides: BothSides) -> Review:
    reviewed, left_out, uncompared = sides.reviewed, sides.left_out, list(sides.uncompared)
    if not reviewed:  # A new op for which no call is known is only named, since it broke nothing.
        uncompared = uncompared or [*left_out, *sorted(sides.unchecked.keys() & sides.old.ops.keys())]
    return dataclasses.replace(
        review,
        environment=sides.new.environment,
        broken=tuple(sides.broken.values()),
        changed=tuple(sides.changed),
        reviewed=tuple(reviewed),
        left_out=tuple(left_out),
        unchecked=sides.unchecked,
        not_run=tuple(sides.edits.not_run(*sides.lines_compared(reviewed), reviewed)),
        uncompared=tuple(uncompared),
    )


def _opened(source: Source, config: Config, where: str) -> Side:
    """Open a side, without the ops that the config skips."""
    try:
        side = Side(config, source)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    side.ops = {name: op for name, op in side.ops.items() if config.audited.why_skipped(op) is None}
    return side


def _check_modules(old: Side, new: Side) -> None:
    for module, error in new.survey.broken_modules.items():
        if error.endswith(LIKE_A_SCRIPT):
            continue
        if module not in old.survey.broken_modules:
            raise InputError(
                f"{module} cannot be imported in this checkout: {error}. Mend that, or install what it needs."
            )
        note(f"Note: {module} cannot be imported on either side, so its ops are left out: {error}")
