"""`pytest --emulate-mps` and `python -m auditbot.emulate`, each in a real process."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import auditbot
from auditbot.emulate import _require_module
from auditbot.errors import InputError
from auditbot.pytest_plugin.known_failures import KnownFailures
from tests.support.sweeping import needs_a_missing_kernel

ROOT = Path(auditbot.__file__).parent.parent
[(NAME, MODULE)] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
    "pytest11"
].items()

LIBRARY = """
import torch

scripted_on_import = getattr(torch.jit, "script", lambda function: function)

@scripted_on_import
def twice(x):
    return x * 2

def check_pair(x, y):
    x + y

def shift(x):
    check_pair(x, torch.ones(2))

def shuffle(x):
    return torch.channel_shuffle(x.expand(1, 2, 2), 2)

def shout(x):
    raise ValueError("\\x1b[2Jgone")

def exact(x):
    assert type(x) is torch.Tensor

def typo(x):
    if type(x) is not torch.Tensor:
        x = torch.as_tensor(x)
    return y

def too_short(x):
    if type(x) not in (torch.Tensor, type(x)) or len(x) < 3:
        raise ValueError("too short")

def unknown_mode(x):
    if type(x) is torch.Tensor:
        x = x.float()
    raise ValueError("unknown mode")

@getattr(torch.jit, "script_if_tracing", scripted_on_import)
def misshapen(x):
    return x.view(7)

def documented():
    '''
    >>> torch.compile(twice)(1)
    2
    '''
"""
CONFTEST = """
import pytest, torch

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"
assert torch.compile(lambda x: x)(1) == 1

@pytest.fixture
def x():
    return torch.ones(2, device=DEVICE)
"""
TESTS = """
import unittest, pytest, torch, lib

compiled = torch.compile(dynamic=True)(lib.twice)
module = torch.compile(torch.nn.Identity())

@pytest.fixture
def broken(x):
    lib.shift(x)

def test_passes(x): assert lib.twice(x).is_mps
def test_cpu_dlpack(): torch.from_dlpack(torch.ones(2))

@pytest.mark.parametrize("n", ["a b", "c # d"])
def test_shift(x, n): lib.shift(x)
def test_fixture(broken): pass
def test_shuffle(x): lib.shuffle(x)
def test_own_shuffle(x): torch.channel_shuffle(x.expand(1, 2, 2), 2)
def test_double(x): x.double()
def test_value(x): assert x.sum() == 3
def test_shout(x): lib.shout(x)

def test_script(x): torch.jit.script(lib.twice)(x)
def test_compile(x):
    with pytest.raises(Exception):
        torch.compile(lib.twice)(x)
def test_compiled_before(x): compiled(x)
def test_compiled_module(x): module.to("mps")(x)
def test_export(x): torch.export.export(torch.nn.Identity(), (x,))
def test_dlpack(x): torch.from_dlpack(x)
def test_capsule(x): torch.utils.dlpack.to_dlpack(x)
def test_exact(x): lib.exact(x)
def test_typo(x): lib.typo(x)
def test_typo_on_cpu(): lib.typo(torch.ones(2))
def test_unknown_mode(x): lib.unknown_mode(x)
def test_misshapen(x): lib.misshapen(x)
def test_too_short(x): lib.too_short(x)
def test_exact_on_cpu(): lib.exact(torch.nn.Parameter(torch.ones(2)))
def test_same_numbers():
    assert len({(torch.manual_seed(0), torch.rand(1, device=d).item())[1] for d in ("cpu", "mps")}) == 1
def test_event(): torch.mps.Event()

class TestCase(unittest.TestCase):
    def test_unittest(self): torch.compile(lib.twice)
"""


def python(folder, *arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTORCH_"))}
    variables = kept | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def run_pytest(folder, *arguments):
    options = ("-p", MODULE, "-p", "xdist.plugin", "--tb=no", "-rN")
    return python(folder, "-m", "pytest", *options, *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def project(folder):
    folder.mkdir(exist_ok=True)
    for name, text in {"lib.py": LIBRARY, "conftest.py": CONFTEST, "test_lib.py": TESTS}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Return the status, the output, and each test's outcome with its message."""
    folder = project(tmp_path_factory.mktemp("project"))
    status, output = run_pytest(folder, "--emulate-mps", "--doctest-modules", "--junitxml=report.xml")
    outcomes = {
        case.get("name"): f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed"
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }
    return status, output, outcomes


def test_a_conftest_finds_the_device_and_a_scripted_helper_runs_on_it(first_run):
    status, _, outcomes = first_run
    assert status == 1
    assert [test for test in outcomes if outcomes[test] == "passed"] == ["test_passes", "test_cpu_dlpack"]


@pytest.mark.parametrize(
    ("test", "feature"),
    [
        pytest.param(
            "test_script",
            "TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has none"),
        ),
        ("test_compile", "torch.compile"),
        ("test_compiled_before", "torch.compile"),
        ("test_compiled_module", "torch.compile"),
        ("test_unittest", "torch.compile"),
        ("lib.documented", "torch.compile"),
        ("test_export", "torch.export"),
        ("test_dlpack", "DLPack"),
        ("test_capsule", "DLPack"),
        pytest.param(
            "test_event",
            "this: ",
            marks=pytest.mark.skipif(torch.backends.mps.is_built(), reason="a Mac can"),
        ),
        ("test_exact", "`type(x) is Tensor`"),
    ],
)
def test_what_the_emulator_cannot_do_is_skipped(first_run, test, feature):
    assert first_run[2][test].startswith(f"skipped: the emulated MPS device cannot do {feature}")


@pytest.mark.parametrize(
    "test", ["typo", "typo_on_cpu", "unknown_mode", "misshapen", "too_short", "exact_on_cpu", "same_numbers"]
)
def test_a_real_failure_is_not_hidden(first_run, test):
    assert first_run[2][f"test_{test}"].startswith("failure")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text('x #[]"\\@:é\n', max_size=8), st.booleans())
def test_any_id_survives_the_file(tmp_path_factory, text, is_a_parameter):
    path = tmp_path_factory.mktemp("ids") / "known.txt"
    test = f"test_a.py::test_p[{text}]" if is_a_parameter else f"{text}.py::test_p"
    KnownFailures(path, updating=True).settle([], [(test,)])
    assert KnownFailures(path, updating=False)._tests == {test}


def test_an_unquoted_id_that_looks_commented_hides_no_other_test(tmp_path):
    (tmp_path / "known.txt").write_text("test_a.py::test_p[x] # y]")
    known = KnownFailures(tmp_path / "known.txt", updating=False)
    assert (known.holds(("test_a.py::test_p[x] # y]",)), known.holds(("test_a.py::test_p[x]",))) == (
        True,
        False,
    )


def test_failures_are_grouped_by_cause(first_run):
    lines = [line.strip() for line in first_run[1].partition("by cause")[2].splitlines()]
    assert lines[1] == "3  device-placement in lib:shift"
    assert lines[2].startswith("lib.py:14: RuntimeError: Expected all tensors to be on the same device")
    assert lines[3] == "test_lib.py::test_fixture and 2 more"
    assert "1  unsupported-dtype in the tests' own code" in lines
    assert "1  wrong-result in test_lib:test_value" in lines
    assert r"lib.py:20: ValueError: \x1b[2Jgone" in lines


@needs_a_missing_kernel
def test_the_callers_of_a_missing_kernel_are_one_cause(first_run):
    assert "2  missing-op in aten::channel_shuffle" in first_run[1]


def test_known_failures_are_written_then_expected_then_reported_when_they_pass(tmp_path):
    folder, known = project(tmp_path / "project"), tmp_path / "known.txt"
    known.write_text("# mine\ntest_lib.py::test_passes\ntest_lib.py::test_value  # not run here\n")
    # pytest takes the file for a test path at first, and so moves its root folder up.
    options = ("--emulate-mps", "--known-failures", "../known.txt", "-k")
    status, output = run_pytest(
        folder, *options, "passes or shift or fixture", "--update-known-failures", "-n1"
    )
    assert status == 0, output
    assert "3  device-placement in lib:shift" in output
    written = (
        "# mine\ntest_lib.py::test_value  # not run here\n"
        '"test_lib.py::test_shift[c # d]"\ntest_lib.py::test_fixture\ntest_lib.py::test_shift[a b]\n'
    )
    assert known.read_text() == written

    (folder / "lib.py").write_text(LIBRARY.replace("torch.ones(2)", "x"))
    status, output = run_pytest(folder, *options, "shift or value or double")
    assert status == 1
    assert "1 failed, 2 passed" in output
    assert "1 xfailed" in output
    assert "known.txt: 1 still fail, 2 now pass, 1 did not run" in output
    assert "now passes: test_lib.py::test_shift[c # d]" in output
    assert "wrong-result" not in output
    assert known.read_text() == written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    path = tmp_path / "known.txt"
    path.write_bytes("a b/test_a.py::T::test_b[x[0]] \r\n\r\n  test_a.py::test_c # [é]".encode(encoding))
    known = KnownFailures(path, updating=False)
    assert known.holds(("a b/test_a.py::T::test_b[x[0]]",))
    assert known.holds(("test_a.py::test_c",))
    assert not known.holds(("a b/test_a.py::T::test_b",))


@pytest.mark.parametrize(
    "line",
    [
        b"<<<<<<< HEAD",
        b"test_a.py::test_b[mps-fl",
        b'["test_a.py::test_b"]',
        b"FAILED test_a.py::test_b - RuntimeError",
        b"test_a.py::test_b\0\0",
        b"test_a.py::test_\xff",
    ],
)
def test_a_damaged_file_is_refused_with_its_line(tmp_path, line):
    path = tmp_path / "known.txt"
    path.write_bytes(b"test_a.py::test_a\n" + line)
    with pytest.raises(InputError, match=r"known\.txt, line 2: "):
        KnownFailures(path, updating=True)


def test_a_new_file_is_written_only_when_asked_for(tmp_path):
    path = tmp_path / "known.txt"
    with pytest.raises(InputError, match="does not exist"):
        KnownFailures(path, updating=False)
    with pytest.raises(InputError, match="Cannot write"):
        KnownFailures(tmp_path / "absent" / "known.txt", updating=True)
    KnownFailures(path, updating=True).settle([], [("test_a.py::test_b",)])
    assert KnownFailures(path, updating=False).holds(("test_a.py::test_b",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--emulate-mps", "--known-failures=."), "Cannot read"),
        (("--known-failures=known.txt",), "Add --emulate-mps"),
        (("--update-known-failures",), "Add --known-failures FILE"),
    ],
)
def test_bad_options_are_usage_errors(tmp_path, arguments, message):
    status, output = run_pytest(tmp_path, *arguments)
    assert status == 4
    assert message in output
    assert "Traceback" not in output


def test_the_installed_plugin_does_nothing_unless_asked(tmp_path):
    record = tmp_path / "plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[pytest11]\n{NAME} = {MODULE}\n")
    (record / "RECORD").write_text("auditbot/__init__.py,,\n")
    (tmp_path / "test_idle.py").write_text(
        "import sys\n"
        "def test_idle(pytestconfig):\n"
        "    assert pytestconfig.option.emulate_mps is False\n"
        "    assert not {'torch', 'auditbot.pytest_plugin.emulation'} & set(sys.modules)\n"
    )
    # pytest warns of a plugin's package that was imported before it, as `auditbot.emulate -m pytest` does.
    status, output = python(
        tmp_path, "-c", "import auditbot, pytest; raise SystemExit(pytest.main(['-Werror']))"
    )
    assert status == 0, output
    assert "emulated" not in output


def test_a_module_runs_with_its_arguments(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__init__.py").write_text("import torch; x = torch.ones(1, 2, 2, device='mps')")
    (tmp_path / "tool/__main__.py").write_text(
        "import sys, torch, tool; print(torch.channel_shuffle(tool.x, 2).device, sys.argv[1:]); sys.exit(7)"
    )
    command = ("-m", "auditbot.emulate", "-m", "tool", "--help", "-m", "a b")
    status, output = python(tmp_path, *command, PYTORCH_ENABLE_MPS_FALLBACK="1")
    assert status == 7, output
    assert output.startswith("mps:0 ['--help', '-m', 'a b']")


def test_a_script_imports_what_is_beside_it_and_its_traceback_is_its_own(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/beside.py").write_text("import torch; x = torch.ones(1, device='mps')")
    (tmp_path / "bin/script.py").write_text("import sys, beside; print(beside.x.device, sys.argv[1:])")
    with (tmp_path / "bin/script.py").open("a") as script:
        script.write("\nbeside.x + beside.x.cpu()")
    status, output = python(tmp_path, "-m", "auditbot.emulate", "bin/script.py", "-m")
    assert (status, "mps:0 ['-m']\n" in output, "at least two devices" in output) == (1, True, True)
    assert output.count('File "') == output.count('File "bin/script.py", line 2') == 1


def test_a_missing_script_is_a_usage_error(tmp_path):
    status, output = python(tmp_path, "-m", "auditbot.emulate", "absent.py")
    assert status == 2
    assert "'absent.py' does not exist" in output


@pytest.mark.parametrize("name", ["absent", "absent.tool", "json.tool.deeper", ".json", "email"])
def test_a_module_that_cannot_run_is_a_usage_error(name):
    with pytest.raises(click.UsageError, match=f"No module named '{name}"):
        _require_module(name)
