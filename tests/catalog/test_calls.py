"""Where calls come from, on a small library that is written for each test."""

import importlib
import sys
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.cases import make_case, with_sizes
from auditbot.protocol.library_source import LibrarySource
from auditbot.worker.bench import Bench
from auditbot.worker.catalog.discovery import discover
from auditbot.worker.catalog.examples import statements_in
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.search import find_calls
from auditbot.worker.literals import source_of

HEADER = "from __future__ import annotations\nimport torch\nfrom torch import Tensor, nn\n"


class Library:
    def __init__(self, root, files, **settings):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(HEADER + textwrap.dedent(text))
        importlib.invalidate_caches()
        module = importlib.import_module("toy")
        config = replace(load_config(), library="toy")
        own = replace(config.for_library("toy"), **settings)
        self.bench = Bench(EmulatedMps(), LibrarySource(str(root), ()), config, lambda *_: None)
        self.tools = Knowledge("toy", own), Scripts("toy", own)
        ops, self.broken = discover(module, self.bench.source)
        self.ops = {op.name: op for op in ops}

    def calls(self, name):
        return find_calls(self.ops[name], (), *self.tools, self.bench).calls

    def script(self, name, shape="base", placement=None):
        call = self.calls(name)[0]
        case = make_case(name, call, placement or next(iter(call.builds)), shape)
        return f"{case.prelude('cpu')}\nresult = {case.invocation}\n"


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda text="", files=(), **settings: Library(
        tmp_path / "toy", {"__init__.py": text, **dict(files)}, **settings
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def test_each_op_has_one_name_and_unimported_subpackages_count(library):
    toy = library(
        "from toy.ops import blur\ndef old_blur(*args, **kwargs):\n    return blur(*args, **kwargs)",
        {
            "ops/__init__.py": "from toy.ops.filters import blur",
            "ops/filters.py": "def blur(image): return image + 1\ndef internal(image): return image",
            "extra/__init__.py": "def sharpen(image): return image * 2",
            "optional.py": "import not_installed",
        },
    )
    assert toy.ops.keys() == {"toy.blur", "toy.extra.sharpen"}
    assert set(toy.ops["toy.blur"].aliases) == {"toy.old_blur", "toy.ops.blur", "toy.ops.filters.blur"}
    assert "not_installed" in toy.broken["toy.optional"]
    assert "import toy.extra\n" in toy.script("toy.extra.sharpen")


def test_an_example_scales_with_every_batched_argument(library):
    toy = library('''
        def warp(picture, move, keep, to):
            """
            >>> warp(torch.ones(1, 2, 5, 6).double(), torch.eye(3)[None], torch.ones(1, 5, 6).bool(), (5, 6))
            """
            assert picture.shape[1] == 2 and len(picture) == len(move)
            assert picture.shape[2:] == keep.shape[1:] == to
            return picture * keep[:, None] + move.sum()
    ''')
    variables = {}
    exec(toy.script("toy.warp", "batch 8"), variables)
    assert [tuple(variables[name].shape) for name in ("picture", "move", "keep")] == [
        (8, 2, 256, 256),
        (8, 3, 3),
        (8, 256, 256),
    ]
    assert (variables["picture"].dtype, variables["keep"].dtype) == (torch.float32, torch.bool)


def test_a_size_that_the_op_fixes_is_not_scaled(library):
    toy = library("def describe(image: Tensor):\n    return image.view(len(image), 3 * 32 * 32)")
    assert list(toy.calls("toy.describe")[0].shapes) == ["batch 1", "batch 8"]


def test_a_guess_obeys_annotations_and_documented_shapes(library):
    toy = library('''
        def distance(input: Tensor, mean: float):
            """Args:
                input: the points, with shape :math:`(B, N, 5)`.
            """
            return input - mean
    ''')
    script = toy.script("toy.distance")
    assert "input = torch.rand(2, 16, 5).to(device)" in script
    assert "toy.distance(input, 0.5)" in script


def test_a_guess_against_the_documentation_is_not_trusted(library):
    toy = library('''
        def area(image: Tensor):
            """image: shape (B, 2)."""
            return image[:, :, 5, 5]
    ''')
    assert [call.trusted for call in toy.calls("toy.area")] == [False]


def test_optional_and_tensor_valued_constructor_arguments_are_tried(library):
    toy = library("""
        class Shift(nn.Module):
            def __init__(self, factor: float | Tensor, mean: Tensor | None = None):
                super().__init__()
            def forward(self, image):
                return image + 1
    """)
    builds = "\n".join(lines for call in toy.calls("toy.Shift") for lines in call.builds.values())
    assert "toy.Shift(torch.tensor(0.5)).to(device)" in builds
    assert "toy.Shift(torch.tensor(0.5).to(device)).to(device)" in builds
    assert "mean=torch.full((3,), 0.5)" in builds


def test_a_module_is_left_unmoved_only_where_the_library_documents_it(library):
    text = """
        class Plain(nn.Module):
            def forward(self, image): return image + 1
        class Sampler(Plain):
            def draw_on(self, device): pass
    """
    toy = library(text, placement_methods={"draw_on": "device"})
    assert list(toy.calls("toy.Plain")[0].builds) == ["to", "default-device"]
    assert list(toy.calls("toy.Sampler")[0].builds) == ["to", "default-device", "inputs", "draw_on"]


def test_a_module_whose_to_is_broken_is_still_called_unmoved(library):
    text = """
        class Sampler(nn.Module):
            def forward(self, image): return image + 1
            def draw_on(self, device): pass
            def to(self, device): raise TypeError
    """
    toy = library(text, placement_methods={"draw_on": "device"})
    assert toy.calls("toy.Sampler")[0].builds.keys() == {"inputs"}


def test_a_recipe_can_put_its_module_in_eval_mode(library):
    text = """
        class Matcher(nn.Module):
            def forward(self, image):
                assert not self.training
                return image + 1
    """
    script = library(text, recipes={"*.Matcher": ("op().eval()(image)",)}).script("toy.Matcher")
    assert "module = toy.Matcher().eval().to(device)" in script


def test_a_recipe_reaches_a_method_and_one_that_does_not_fit_is_skipped(library):
    recipes = {"*.Clusters": ("op(gone=1).fit(image)", "op(2).renamed(image)", "op(2).fit(torch.rand(N, 7))")}
    text = """
        class Clusters:
            def __init__(self, k): pass
            def fit(self, rows): return rows.view(-1, 7).mean(0)
    """
    script = library(text, recipes=recipes).script("toy.Clusters", "N=1024")
    assert script.endswith(
        "rows = torch.rand(1024, 7).to(device)\nmodule = toy.Clusters(2)\nresult = module.fit(rows)\n"
    )


def test_a_size_symbol_is_replaced_but_a_keyword_or_a_string_is_not():
    assert with_sizes("f('é H', H, H=W, x=a.H)", {"H": 256, "W": 8}) == "f('é H', 256, H=8, x=a.H)"


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(LITERALS)
def test_a_written_value_reads_back(value):
    assert eval(source_of(value, repr)) == value


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            [">>> a", "... b", ">>>c", "  >>> d  # doctest: +SKIP", ">>> e  # doctest: +NO", "out", ""]
        )
    )
)
def test_any_docstring_gives_statements_and_never_a_skipped_one(lines):
    assert all(statement.startswith("a") for statement in statements_in("\n".join(lines)))
