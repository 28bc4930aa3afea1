"""What the user's config says in vain. Each result is a note for the run."""

from collections.abc import Iterable, Iterator, Sequence

from auditbot.catalog.knowledge import patterns_in
from auditbot.config import Config
from auditbot.errors import did_you_mean
from auditbot.records.cases import Op
from auditbot.records.measurements import Measurement
from auditbot.sweep.selection import nearest_patterns


def unmatched_names(config: Config, ops: Sequence[Op]) -> Iterator[str]:
    """They are no error, since one config may serve several libraries and versions."""
    package = config.library.partition(".")[0]
    for name in config.libraries:
        if name.lower() != package.lower() and (hint := did_you_mean(name, [package], cutoff=0.8)):
            yield f"The config's libraries.{name} is not used.{hint}"
    for key in config.for_library(package).recipes:
        for pattern in patterns_in(key):
            if not any(op.matches(pattern) for op in ops):
                yield f"The recipe for {pattern!r} matches no public op.{nearest_patterns(pattern, ops)}"


def failed_recipes(measurements: Iterable[Measurement]) -> Iterator[str]:
    for measurement in measurements:
        for recipe, why in measurement.unused_recipes.items():
            yield f"The recipe {recipe!r:.120} is not used for {measurement.op}: {why}"
