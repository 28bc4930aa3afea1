"""From the user's options to a review: picks the ops, measures both sides, and writes the result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from auditbot.commands.checkouts import Repository
from auditbot.commands.review.comparing import compared
from auditbot.commands.review.index import Callers, Index, index_of_run, read_cached, up_to_date, write_cached
from auditbot.commands.review.places import place_of
from auditbot.commands.review.sides import opened_sides
from auditbot.commands.review.source import OUTSIDE, ChangedPart, Package
from auditbot.config import Config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.errors import InputError
from auditbot.records.reviews import Review, ReviewFile
from auditbot.render.review import render_review
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.comparison import ComparisonFile
from auditbot.terminal import note, say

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
        folder.prepare_in_a_checkout(out)
        if (out / folder.RUN).exists():  # That run stays whole.
            folder.prepare(out := out / "review")
        note(f"Reviewing the changes to {repository.package} since {commit[:8]}, the merge base with {base}.")
        with folder.locked(out):
            review = _review(repository, commit, old_folder, index, config, request.budget_s)
            text = render_review(review, templates)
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
        return msgspec.structs.replace(index, files=Package(swept, repository.package).outlines({}))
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
    return replace(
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
    folder.write_json(out / "review.json", summary)
    folder.write_text(out / "review.md", f"{text}\n")
