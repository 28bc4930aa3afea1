"""Which ops can a change affect? An index says which functions each op reaches."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from auditbot.engine.changes import OUTSIDE, ChangedPart, Outline, Package, changes
from auditbot.engine.sides import Side
from auditbot.errors import InputError
from auditbot.protocol.messages import FindCalls
from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record, to_json, unordered_digest
from auditbot.records.cases import Op
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import TRANSIENT
from auditbot.runs import folder
from auditbot.terminal import note

_MANY_OPS = 50  # enough to be worth starting every worker


class Index(Record, kw_only=True):
    format: int = FORMAT
    reaches: dict[str, dict[str, int]] = {}  # by op, as in a measurement
    files: dict[str, Outline] = {}  # the source that it describes; empty if that is not known


def index_of_run(run: Path, library: str) -> tuple[Index | None, str | None]:
    """Return a run's index, and the commit that it swept."""
    on = folder.read_run(run).environment
    if on.library != library:
        raise InputError(
            f"The run in {run} is of {on.library}, not of {library}. Give --run a sweep of {library}, "
            "name the library with --library, or leave --run out."
        )
    reaches = _reaches(folder.read_journal(run))
    if not any(reaches.values()):
        note(f"Note: the run in {run} does not say which functions its ops reach, so it is not used.")
        return None, None
    return Index(reaches=reaches), on.commit


def _reaches(measurements: Iterable[Measurement]) -> dict[str, dict[str, int]]:
    reaches: dict[str, dict[str, int]] = defaultdict(dict)
    for m in measurements:
        if m.step == "catalog" and m.code not in TRANSIENT:
            reaches[m.op] |= m.reaches
    return dict(reaches)


def index_of_base(base: Package, side: Side, given: Index | None) -> Index:
    """Bring the given index up to date, or else the cached one. `side` runs the base."""
    config, home = side.config, os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    # Recipes decide what an op reaches, so each set of them has its own file.
    key = unordered_digest((config.for_library(config.library), config.catalog))
    path, cached = Path(home, "auditbot", "reach", f"{config.library}-{key}.json"), Index()
    if given:
        return _up_to_date(given, base, side)
    with suppress(InputError):  # A cache that is missing or damaged costs only time.
        cached = read_json(path, Index, remedy="")
    if (index := _up_to_date(cached, base, side)) != cached:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            folder.replace_file(path, to_json(index).decode())
        except (OSError, InputError):
            note(f"Note: the index cannot be kept in {path.parent}. Name another place in XDG_CACHE_HOME.")
    return index


def _up_to_date(index: Index, base: Package, side: Side) -> Index:
    """Index again the ops that are missing, and those whose code has changed since."""
    files, pool = base.outlines(index.files), side.pool
    changed = changes(index.files, files) if index.files else []
    current = side.ops.keys() - Callers(index, side.ops.values(), base).in_order(changed)
    kept = {op: reached for op, reached in index.reaches.items() if op in current}
    wanted = [op for op in side.ops.values() if op.name not in kept]
    if len(wanted) <= _MANY_OPS:
        pool.at_once = max(1, len(pool.workers) // 2)
    pool.run("Indexing", wanted, lambda op, ask: ask(FindCalls(op)))
    return replace(index, reaches=kept | _reaches(pool.journal.measurements()), files=files)


class Callers:
    """Which ops a change can affect, each with the number of calls that lie between."""

    def __init__(self, index: Index, ops: Iterable[Op], source: Package) -> None:
        self._source, self._reaches = source, index.reaches
        self._by_function: dict[str, dict[str, int]] = defaultdict(dict)
        for op in ops:
            # An op with no known call still depends on its own definition.
            for function, depth in (index.reaches.get(op.name, {}) | {op.definition: 0}).items():
                self._by_function[function][op.name] = depth
        self._known: dict[ChangedPart, dict[str, int]] = {}

    def in_order(self, changed: Iterable[ChangedPart]) -> list[str]:
        """Return the ops, most direct callers first. At each depth the changes take turns."""
        ranks = []
        for change in changed:
            # An op that reaches few functions is quick, and shows the change as well as any.
            nearest = sorted(
                (depth, len(self._reaches.get(op, ())), op) for op, depth in self.of(change).items()
            )
            ranks += [
                (change.name == OUTSIDE, depth, turn, op) for turn, (depth, _, op) in enumerate(nearest)
            ]
        return list(dict.fromkeys(op for *_, op in sorted(ranks)))

    def of(self, change: ChangedPart) -> dict[str, int]:
        if change not in self._known:
            self._known[change] = {}  # Ends the search in functions that name each other.
            self._known[change] = self._beyond_the_index(change) | self._by_function.get(change.function, {})
        return self._known[change]

    def _beyond_the_index(self, change: ChangedPart) -> dict[str, int]:
        """Find callers that the index lacks: it misses code that is cached, or that runs only on a device."""
        owner, is_reached = change.name.rpartition(".")[0], change.function in self._by_function
        if change.name == OUTSIDE:
            return _nearest(ops for f, ops in self._by_function.items() if f.startswith(f"{change.module}:"))
        if owner:  # A method may be called under any name, or take the place of an inherited one.
            prefix = f"{change.module}:{owner}."
            of_the_class = (ops for f, ops in self._by_function.items() if f"{f}.".startswith(prefix))
            return {} if is_reached else _nearest(of_the_class)
        users = self._through_users(change, only_branching=is_reached)
        return {op: depth + 1 for op, depth in users.items()}

    def _through_users(self, change: ChangedPart, *, only_branching: bool) -> dict[str, int]:
        """Return the ops that reach code which names the change, also through imports.

        With `only_branching`, that code counts only if it tests the device, the dtype or the layout.
        """
        seen, waiting, found = {change}, [change], []
        while waiting:
            for user in set(self._source.users_of(waiting.pop())) - seen:
                seen.add(user)
                if not self._source.has_function(user):
                    waiting.append(user)
                elif not only_branching:
                    found.append(self.of(user))
                elif self._source.branches_on_the_setting(user):
                    found.append(self._by_function.get(user.function, {}))
        return _nearest(found)


def _nearest(groups: Iterable[dict[str, int]]) -> dict[str, int]:
    """Join groups of ops, and keep the least depth of each."""
    deepest_first = sorted((pair for group in groups for pair in group.items()), key=lambda pair: -pair[1])
    return dict(deepest_first)
