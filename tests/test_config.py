import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.config import load_config
from auditbot.errors import InputError

CLEAN = "sweep:\n  seeds: 5\nlibraries:\n  other:\n    skip: {'other.io.*': lit des données}\n"


def load(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_a_file_is_merged_over_the_defaults(tmp_path):
    config, defaults = load(tmp_path, CLEAN), load_config()
    assert (config.sweep.seeds, config.sweep.timeout_s) == (5, defaults.sweep.timeout_s)
    assert config.for_library("other.ops").skip == {"other.io.*": "lit des données"}
    assert config.for_library("other").checks == defaults.for_library("unheard_of").checks
    assert config.for_library("kornia") == defaults.for_library("kornia")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("sweep", "Sweep").replace("seeds", "SEEDS").encode(),
        (CLEAN + "timing:\n  # max_s: 1\n").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


def test_the_letter_case_of_a_library_or_a_device_makes_no_difference(tmp_path):
    text = "libraries: {Kornia: {skip: {a: b}}, RoMa: {skip: {c: d}}}\ndevices: {MPS: {memory_gb: 3}}"
    config, clean = load(tmp_path, text), load(tmp_path, text.lower())
    assert config.devices == clean.devices
    assert config.for_library("kornia") == clean.for_library("kornia")
    assert config.for_library("roma").skip == {"c": "d"}


def test_a_device_with_a_backend_of_its_own_is_another_device(tmp_path):
    config = load(tmp_path, "devices: {MPS: {backend: 'a:B', memory_gb: 1, work_gb: 1, variables: {}}}")
    assert (config.devices["MPS"].backend, config.devices["mps"]) == ("a:B", load_config().devices["mps"])


def test_supports_takes_settings_in_any_letter_case_and_names_them_for_a_wrong_one(tmp_path):
    config = load(tmp_path, "libraries: {other: {supports: [Float16]}}")
    assert config.for_library("other").supports == ("float16",)
    assert "float16" not in config.for_library("unheard_of").supports
    with pytest.raises(InputError, match=r"libraries\.other\.supports has 'half'.*channels_last"):
        load(tmp_path, "libraries: {other: {supports: [half]}}")


def test_an_empty_file_is_the_defaults(tmp_path):
    assert load(tmp_path, "# nothing yet\n") == load_config()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sweep: {seed: 2}", "unknown key sweep.seed. Did you mean seeds?"),
        ("libraries: {kornia: {recipies: {}}}", "libraries.kornia.recipies. Did you mean recipes"),
        ("sweep: {seeds: 2}\nsweep: {seeds: 3}", "line 2: the key sweep repeats line 1"),
        ("sweep: {seeds: 2, Seeds: 3}", "sweep.seeds is given twice"),
        ("sweep: {seeds: many}", "sweep.seeds cannot be 'many'"),
        ("sweep: {seeds: 0}", "sweep.seeds cannot be 0"),
        ("sweep: {timeout_s: .nan}", "sweep.timeout_s cannot be nan"),
        ("sweep: 3", "sweep must hold `key: value` lines"),
        ("- a list", "the file must hold"),
        ("devices: {mine: {memory_gb: 1}}", "backend"),
        ("libraries: {kornia: {recipes: {a: ['op(']}}}", "no Python expression"),
        ("sweep:\n\tseeds: 2", "line 2: not valid YAML"),
        ("library: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
        pytest.param(BOMB, "expands to more than", id="alias bomb"),
        ("a: &a [*a]", "expands to more than"),
        pytest.param("a: " + "[" * 50_000, "nest", id="brackets"),
        pytest.param("".join(f"{' ' * i}a:\n" for i in range(99)), "nested more than", id="nesting"),
        pytest.param("#" * 2**21, "over the limit of 1 MB", id="size"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, content)
    assert message in str(refusal.value)
    assert "config.yaml" in str(refusal.value)


PIECES = [
    "sweep",
    "seeds",
    "libraries",
    "devices",
    "kornia",
    ": ",
    "\n",
    "  ",
    "- ",
    "1",
    "{",
    "}",
    "[",
    "]",
    "&a ",
    "*a",
    "? ",
    "<<",
    "~",
]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_config_or_a_clear_error(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    try:
        outcome = load(folder, text).library
    except InputError as error:
        outcome = str(error)
    assert outcome == "kornia" or "config.yaml" in outcome
