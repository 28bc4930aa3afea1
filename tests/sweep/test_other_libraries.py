"""Calls from a library's own tests and scripts, guesses that follow errors, and what a library promises."""

import pytest

from tests.support.sweeping import auditbot, raised_by_reproducers, selecting, short_names, sweep

LIBRARY = '''
import torch
from torch import Tensor, nn

def lookup(table, keys, scheme):
    assert keys.dtype == torch.int64 and scheme in {"rows-7", "columns-7"}
    return table[keys] * (torch.ones(table.shape[1]) if scheme == "columns-7" else 2)

def visit(callback, grid):
    assert grid.shape == (7, 5)
    return callback(grid)

class Tally:
    def __init__(self, code):
        assert code == 1234
        self.seen = []

    def update(self, scores):
        self.seen.append(scores)

    def compute(self):
        first, second = self.seen
        return (first + second).double().mean()

class Mean:
    def __init__(self):
        self.total = None

    def compute(self):
        return 0 if self.total is None else self.total.double()

    def update(self, image):
        self.total = image.sum()

class Streak:
    """
    >>> streak = Streak(77)
    >>> streak.push(torch.rand(5))
    >>> _ = streak.longest()
    """
    def __init__(self, code):
        assert code == 77

    def push(self, scores):
        self.scores = scores

    def longest(self):
        return self.scores * torch.arange(len(self.scores))

def pyramid(image: Tensor):
    if min(image.shape[-2:]) < 130:
        raise ValueError("expected at least 130x130")
    return image * torch.ones(image.shape[-1])

def voxel_mean(image: Tensor):
    if image.shape[1:3] != (1, 16):
        raise ValueError("it needs 3 spatial dimensions")
    return image.double().mean()

def score(image: Tensor, task: str):
    if task not in KNOWN:
        raise ValueError("task must be 'binary' or 'ranking'")
    return image.double()

KNOWN = ("binary", "ranking")

def to_gpu(image: Tensor):
    return image + torch.zeros(1, device="cuda")

class Tint(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.ones(3, 1, 1)

    def forward(self, image: Tensor):
        return image * self.gains.to(image)

def unit_length(image: Tensor):
    return image / (image.abs().sum(1, keepdim=True) + 1e-8)

def flatten(image: Tensor):
    return image.view(len(image), -1)

def flatten_anything(x: Tensor):
    return x.view(len(x), -1)

def singular_vectors(image: Tensor):
    return torch.linalg.svd(image[..., :2, :].flatten(1, 2)[..., :256])[2]

def fill_with_noise(image: Tensor):
    return image.uniform_()

def make_table(code, wide: bool = False, **options):
    assert code == 55
    if wide:
        return torch.zeros(6, device=options["device"])
    return torch.ones(3, device=options["device"])

def grouped(image: Tensor):
    assert image.shape[1] % 32 == 0
    return image.double()

def rotate(vectors: Tensor):
    assert vectors.shape[1:] == (7,), "Input should be a Bx7 tensor."
    return vectors.double()

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image):
        return image.double() ** 2

def pick(scores, classes, costs):
    assert classes == {4, 9} and costs.ndim == 2
    return scores * torch.tensor(costs[0], dtype=torch.float32)
'''
SUITE = """
import os, time
import pytest, torch
import shelf

def test_refuses():
    with pytest.raises(AssertionError):
        shelf.lookup(torch.rand(4, 3), torch.rand(2), "rows-7")

def test_crashes():
    os.abort()

def test_hangs():
    time.sleep(600)

def test_fails():
    assert shelf.visit(lambda grid: grid, torch.rand(7, 5)) is None

@pytest.mark.parametrize("rows", [40, 41, 42])
@pytest.mark.parametrize("scheme", ["rows-7", "columns-7"])
def test_lookup(rows, scheme):
    shelf.lookup(torch.rand(rows, 30), torch.tensor([0, 2]), scheme)
"""
SCRIPT = """
import numpy, torch, shelf
shelf.make_table(55, device=None)
shelf.pick(torch.rand(2), {9, 4}, numpy.eye(2))
tally = shelf.Tally(1234)
for _ in range(2):
    tally.update(torch.rand(100))
tally.compute()
"""


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    for name, text in {"shelf.py": LIBRARY, "test_shelf.py": SUITE, "use.py": SCRIPT}.items():
        (folder / name).write_text(text)
    (folder / "config.yaml").write_text(
        "{library: shelf, device: emulated-mps, explain: {patch_tries: 0}, recording: {test_s: 2},"
        f" libraries: {{shelf: {{calls_from: ['{folder / 'use.py'}']}}}}}}"
    )
    return folder


@pytest.fixture(scope="module")
def audit(top):
    options = ("--config", top / "config.yaml", "--calls-from", top / "test_shelf.py")
    return sweep(top / "out", *options, path=[top])


def calls_of(audit, name):
    [line] = (line for line in audit.journal if line["op"] == f"shelf.{name}" and line["step"] == "catalog")
    return line.get("calls", [])


def test_exactly_the_planted_faults_merit_an_issue(audit):
    assert {(*short_names(f), f["kind"]) for f in audit.findings if not f["tracker_only"]} == {
        ("lookup", "device-placement"),
        ("Tally", "unsupported-dtype"),
        ("Mean", "unsupported-dtype"),
        ("Streak", "device-placement"),
        ("pyramid", "device-placement"),
        ("voxel_mean", "unsupported-dtype"),
        ("score", "unsupported-dtype"),
        ("to_gpu", "device-placement"),
        ("flatten", "crash"),
        ("grouped", "unsupported-dtype"),
        ("rotate", "unsupported-dtype"),
        ("Square", "unsupported-dtype"),
        ("pick", "device-placement"),
    }


def test_one_call_is_kept_for_each_way_through_the_code_and_none_that_raised(audit):
    recorded = [call for call in calls_of(audit, "lookup") if call["origin"] == "recorded"]
    assert sorted(call["invocation"].split("'")[1] for call in recorded) == ["columns-7", "rows-7"]
    assert "N" in recorded[0]["sizes"]


def test_a_reproducer_calls_the_methods_in_order_and_needs_no_file(audit, top):
    finding = audit.finding("unsupported-dtype", "Tally.compute")
    assert [line.partition("(")[0] for line in finding["repro"].splitlines()[-3:]] == [
        "module.update",
        "module.update",
        "result = module.compute",
    ]
    assert "float64" in raised_by_reproducers([finding], top)[finding["id"]]


def test_notes_name_the_tests_that_were_lost_and_the_argument_that_has_no_source(audit):
    notes = " ".join(audit.run["notes"])
    assert "test_crashes ended with status -6" in notes
    assert "test_hangs ran past 2 s" in notes
    assert "In shelf.visit, `callback` cannot be written down" in notes
    assert "A fault of this machine" not in notes


def test_what_is_not_promised_or_only_guessed_or_only_uploaded_is_listed(audit):
    reasons = {
        name: (f["evidence"]["fault"] or {}).get("minor")
        for f in audit.findings
        for name in short_names(f)
        if f["tracker_only"]
    }
    assert reasons["unit_length"] == "`supports` does not list float16"
    assert reasons["flatten_anything"].startswith("only a guessed input")
    assert audit.finding("device-placement", "Tint.forward")["evidence"]["upload"]["is_kept"]


def test_the_tracker_folds_what_is_not_promised_with_the_line_that_turns_it_on(audit, top):
    done = auditbot("triage", "--dry-run", "--run", audit.path, "--out", top / "plan")
    assert done.returncode == 0, done.stderr
    before, _, folded = (top / "plan/drafts/tracker.md").read_text().partition("does not promise")
    assert "unit_length" not in before
    assert "`libraries.shelf.supports`" in folded
    assert "unit_length" in folded


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py", None, "There is no"),
        ("test_empty.py", "import no_such_module\ndef test_it(): pass", "collected no test"),
        ("broken.py", "raise SystemExit(7)", "ended with status 7"),
    ],
)
def test_a_path_that_gives_nothing_is_refused_and_the_folder_stays(top, tmp_path, name, text, message):
    if text:
        (tmp_path / name).write_text(text)
    options = ("--library=shelf", "--device=emulated-mps", *selecting("lookup"), "--out", tmp_path / "out")
    done = auditbot("sweep", *options, "--calls-from", tmp_path / name, path=[top])
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out/run.json").exists()


@pytest.mark.parametrize(
    ("limit", "then", "message"),
    [
        ("memory_gb: 1", "kept = bytearray(b'1') * 2**30", "used more than 1 GB"),  # torch may take half.
        ("disk_mb: 1", "print('1' * 2**21, flush=True)", "wrote more than 1 MB"),
        ("max_s: 8", "", "ran out of time"),
    ],
)
def test_a_limit_ends_a_recording_and_keeps_its_calls(top, tmp_path, limit, then, message):
    call = "shelf.lookup(torch.rand(4, 3), torch.tensor([0, 2]), 'rows-7')"
    (tmp_path / "use.py").write_text(f"import time, torch, shelf\n{call}\n{then}\ntime.sleep(600)")
    (tmp_path / "config.yaml").write_text(f"{{library: shelf, recording: {{{limit}}}}}")
    options = ("--config", tmp_path / "config.yaml", "--device=emulated-mps", "--setting=plain")
    cut = sweep(
        tmp_path / "out", *options, *selecting("lookup"), "--calls-from", tmp_path / "use.py", path=[top]
    )
    assert message in " ".join(cut.run["notes"])
    assert cut.run["exercised"] == ["shelf.lookup"]
