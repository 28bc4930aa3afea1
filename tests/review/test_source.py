"""From an edit to the ops that it can affect."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.commands.review.edits import Edits
from auditbot.engine.changes import Diff, Package, SourcePart
from auditbot.engine.reach import Callers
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
    "lib/helpers.py": """
def star(): return 7
def dotted(): return 8
class Duck:
    def quack(self): return 10
if True:
    def late(): return 11
""",
    "lib/plugins.py": "from .table import register\n@register\ndef plugin(): return 9\n",
    "lib/__init__.py": "from . import plugins\n",
    "lib/more.py": "from .table import KNOWN\nKNOWN.extend([])\n",
    "lib/table.py": "A = 1\nB = A\nKNOWN = []\n"
    "def register(f): KNOWN.append(f)\ndef by_table(): return KNOWN[0]()\n",
    "lib/users.py": """
import lib.helpers
from .helpers import *

def starred(): return star()
def by_module(): return lib.helpers.dotted()
def by_duck(bird): return bird.quack()
def imports_late():
    from .helpers import late as early
    return early()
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
NAMES = {
    "ops": ("clip", "look_up", "Layer"),
    "other": ("other",),
    "table": ("by_table",),
    "users": ("starred", "by_module", "by_duck", "imports_late"),
}
OPS = [Op(name, f"lib.{module}:{name}", "") for module, names in NAMES.items() for name in names]


def package(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return Package(folder, "lib")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("return 3", "return 0", ["clip"]),
        ("return 2", "return 0", ["look_up", "other"]),
        ("return 5", "return 0", ["Layer"]),
        ("LIMIT = 1", "LIMIT = 0", ["clip"]),
        ("size = 4", "size = 0", ["Layer"]),
        ("size = 4", "size = 4\n    def forward(self): ...", ["Layer"]),
        ("def look_up(x):", "def look_up(x, y=1):", ["look_up", "other"]),
        ("'key'] = 6", "'key'] = 0", ["other"]),
        ("..constants", "..others", ["other"]),
        ("def look_up(x):", "def look_up(\n    x,  # a comment\n):\n    'Text.'", []),
        ("return 7", "return 0", ["starred"]),
        ("return 8", "return 0", ["by_module"]),
        ("return 9", "return 0", ["by_table"]),
        ("return 10", "return 0", ["by_duck"]),
        ("return 11", "return 0", ["imports_late"]),
        ("@register\ndef plugin(): return 9", "", ["by_table"]),
        ("from . import plugins\n", "", ["by_table"]),
        ("KNOWN.extend([])", "KNOWN.extend([1])", ["by_table"]),
        ("A = 1\nB = A", "B = A\nA = 1", ["by_table"]),
        ("from . import plugins\n", "from . import plugins\nimport dotted\n", []),
        ("if True", "if False", ["imports_late"]),
    ],
)
def test_an_edit_selects_its_callers(tmp_path, old, new, expected):
    before = package(tmp_path / "before", SOURCES)
    after = package(tmp_path / "after", {name: text.replace(old, new) for name, text in SOURCES.items()})
    assert sorted(Edits(Diff(before, after), OPS, {}, "").candidates) == expected


def test_a_sweep_adds_the_callers_that_the_source_does_not_show(tmp_path):
    callers = Callers(package(tmp_path, SOURCES), OPS, {"other": {"lib.ops:clip": 2}})
    assert callers.of(SourcePart("lib/ops.py", "clip")) == {"clip": 0, "other": 2}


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
