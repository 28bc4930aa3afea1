"""From an edit to the ops that it can affect."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.engine.changes import Diff, Package
from auditbot.engine.reach import Callers, Index
from auditbot.records.cases import Op

SOURCES = {
    "lib/constants.py": "LIMIT = 1\nTABLE = {}\nTABLE['key'] = 6\n",
    "lib/core/__init__.py": "from ..constants import TABLE\n",
    "lib/other.py": """
from .core import TABLE as KNOWN
from .ops import look_up

def other(x):
    return look_up(x) if x.is_mps else KNOWN
""",
    "lib/ops.py": """
import functools
from lib.constants import LIMIT

@functools.cache
def _table():
    return 2

def clip(x):
    def inner():
        return 3
    return x * LIMIT + inner()

def look_up(x):
    return _table()

class Layer:
    size = 4

    @property
    def width(self):
        return 5

    @width.setter
    def width(self, value):
        pass
""",
}
REACHES = {
    "clip": {"lib.ops:clip": 0},
    "look_up": {"lib.ops:look_up": 0},
    "Layer": {"lib.ops:Layer.width": 1},
    "other": {"lib.other:other": 0, "lib.ops:clip": 2},
}


def package(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return Package(folder, "lib")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("return 3", "return 0", ["clip", "other"]),
        ("return 2", "return 0", ["look_up", "other"]),
        ("return 5", "return 0", ["Layer"]),
        ("LIMIT = 1", "LIMIT = 0", ["clip", "other"]),
        ("size = 4", "size = 0", ["Layer", "clip", "look_up", "other"]),
        ("size = 4", "size = 4\n    def forward(self): ...", ["Layer"]),
        ("def look_up(x):", "def look_up(x, y=1):", ["look_up", "other"]),
        ("'key'] = 6", "'key'] = 0", ["other"]),
        ("..constants", "..others", ["other"]),
        ("def look_up(x):", "def look_up(\n    x,  # a comment\n):\n    'Text.'", []),
        ("def other(x):", "def other(x", ["other"]),
    ],
)
def test_an_edit_selects_its_callers(tmp_path, old, new, expected):
    before = package(tmp_path / "before", SOURCES)
    after = package(tmp_path / "after", {name: text.replace(old, new) for name, text in SOURCES.items()})
    ops = [Op(name, f"lib.{'other' if name == 'other' else 'ops'}:{name}", "") for name in REACHES]
    assert Callers(Index(reaches=REACHES), ops, before).in_order(Diff(before, after).parts) == expected


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, len(SOURCES["lib/ops.py"])), st.integers(0, 30), st.binary(max_size=6))
def test_any_damage_gives_lines_of_the_new_file(tmp_path_factory, start, length, inserted):
    folder, source = tmp_path_factory.mktemp("damage"), SOURCES["lib/ops.py"].encode()
    damaged = source[:start] + inserted + source[start + length :]
    before, after = package(folder / "a", SOURCES), package(folder / "b", SOURCES | {"lib/ops.py": damaged})
    assert Diff(before, after).parts == Diff(after, before).parts
    for change in Diff(before, after).parts:
        assert change.file == "lib/ops.py"
        lines = Diff(before, after).lines_of(change)
        assert lines
        assert set(lines) <= set(range(1, len(damaged.splitlines()) + 1))
