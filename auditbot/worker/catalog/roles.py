"""What a tensor argument is, and real values for it. The table is `data/roles.yaml`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from auditbot.config.schema import patterns_in
from auditbot.protocol.cases import SCENE
from auditbot.reading import read_yaml


class Role(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    in_words: str = msgspec.field(name="is")
    names: str
    values: dict[str, str]
    documented: str = ""
    geometry: bool = False
    position: bool = False
    label: bool = False

    @property
    def is_many(self) -> bool:
        """Tell whether it holds an item for each point or pixel, unlike a camera or a matrix."""
        return any(pattern[0] in "N*" for pattern in self.values)

    def value(self, own: str, shape: tuple[int, ...]) -> str | None:
        """Return the source of a real value in the place of `own`, or None if the shape is another role's."""
        for pattern, source in self.values.items():
            if pattern == "*":
                return own if source == "own" else source.format(own=own, **_sizes_by_name(shape))
            item = tuple(int(size) for size in pattern.split() if size != "N")
            if shape[-len(item) :] != item:
                continue
            leading, rank = shape[: -len(item)], len(item)
            if "N" in pattern and leading:
                source, leading, rank = f"({source})[-{leading[-1]}:]", leading[:-1], rank + 1
            elif "N" in pattern:
                source = f"({source})[-1]"
            if leading == (1,):
                return f"({source})[None]"
            return f"({source}).repeat{(*leading, *[1] * rank)}" if leading else source
        return None


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    scene: dict[str, str]
    photo: str
    roles: list[Role]


_TABLE = msgspec.convert(read_yaml(Path(__file__).parent / "data" / "roles.yaml"), _Table)
_TAKEN = re.compile(r"\[-(\d+):\]")  # the last points of the scene
_LEAST_POINTS = 16


def role_of(name: str, shape: tuple[int, ...], description: str) -> Role | None:
    for role in _TABLE.roles:
        is_named = any(fnmatchcase(name, pattern) for pattern in patterns_in(role.names))
        is_documented = role.documented and re.search(role.documented, description, re.IGNORECASE)
        if (is_named or is_documented) and role.value("own", shape):
            return role
    return None


def in_the_scene(values: Sequence[str]) -> tuple[str, list[str]]:
    """Return the lines of the scene that some values need, and the values for a scene of that size."""
    real = [value for value in values if SCENE in value]
    count = max([_LEAST_POINTS, *(int(taken) for value in real for taken in _TAKEN.findall(value))])
    lines: list[str] = []
    for name, source in reversed(_TABLE.scene.items()):
        if re.search(rf"\b{name}\b", "\n".join([*real, *lines])):
            lines.insert(0, f"{name} = {source}")

    def sized(source: str) -> str:
        return re.sub(r"\bN\b", str(count), source).replace(f"[-{count}:]", "")

    return sized("\n".join(lines)), [sized(value) if value in real else value for value in values]


def photo(shape: Sequence[int | str]) -> str:
    """Return the source of an image with dark and flat regions, and a long edge that fades."""
    return _TABLE.photo.format(**_sizes_by_name(shape))


def _sizes_by_name(shape: Sequence[int | str]) -> dict[str, int | str]:
    *_, height, width = 1, 1, *shape
    return {"shape": f"({''.join(f'{size}, ' for size in shape)})", "height": height, "width": width}
