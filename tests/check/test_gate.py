"""`check --against` as the gate for a fix, in a git checkout."""

import contextlib
import dataclasses

import pytest
from msgspec.structs import replace

from auditbot.commands.check import check_ops, exit_status, other_checkout
from auditbot.config import load_config
from auditbot.config.loading import SweepRequest
from auditbot.errors import AuditError, InputError
from auditbot.records.cases import Setting
from auditbot.render.templates import Templates
from tests.support.checkouts import files_in, git

TEMPLATES = Templates()
BEFORE = """
import torch

def mended(image):
    return image + torch.ones(image.shape[-1])

def flipped(image):
    return image + torch.ones(image.shape[-1])

def option(image, invert: bool = False):
    return 1 - image if invert else image * 2

def narrowed(image, invert: bool = False):
    return 1 - image if invert else image * 2

def wrong_there(image):
    return image * (2 if image.is_cpu else 3)

def deliberate(image):
    return image + torch.ones(image.shape[-1])
"""
AFTER = """
import torch

def mended(image):
    return image + torch.ones(image.shape[-1], device=image.device)

def flipped(image):
    return image - torch.ones(image.shape[-1], device=image.device)

def option(image, invert: bool = False):
    return 1 + image if invert else image * 2

def narrowed(image, invert: bool = False):
    return 1 - imag if invert else image * 2

def wrong_there(image):
    return image * 2

def new(image):
    return image * 2

def deliberate(image):
    return image + torch.ones(image.shape[-1])
"""
# What an op of `image` returns, before the edit and after it.
EDITS = {
    "number": ("float(image.mean())", "-1e9"),
    "offset": ("image.mean().item()", "image.mean().item() + 1000"),
    "truth": ("bool(image.max() > 0)", "bool(image.max() < 0)"),
    "listed": ("image[0, 0, 0].tolist()", "image[0, 0, 0].tolist()[::-1]"),
    "array": ("image.cpu().numpy()", "-image.cpu().numpy()"),
    "in_dict": ("{'image': image * 2, 'score': 0.5}", "{'image': image * 2, 'score': 0.6}"),
    "in_dataclass": ("_Scored(image * 2, 1)", "_Scored(image * 2, 2)"),
    "generated": ("(each * 2 for each in image[0, 0, :2])", "(each * 3 for each in image[0, 0, :2])"),
    "deep": ("[[[[[image * 2]]]]]", "[[[[[image * 3]]]]]"),
    "text": ("f'{image.dim()} dims'", "f'{image.dim() + 1} dims'"),
    "in_place": ("_dropped(image.mul_(2))", "_dropped(image.zero_())"),
    "begins_to_write": ("image * 2", "image.mul_(2)"),
    "gradient_in_place": ("image.mul_(2)", "image.add_(image.detach().clone())"),
}
UNCHANGED = {
    "same_number": ("float(image.mean())", "float(image.sum() / image.numel())"),
    "same_in_place": ("_dropped(image.mul_(2))", "_dropped(image.div_(0.5))"),
    "nan_mended": ("image.detach() * torch.nan", "image.detach() * 0"),
}
NOT_COMPARABLE = {
    "closure": ("(image * 2, lambda: 1)", "(image * 2, lambda: 2)"),
    "clock": ("(image * 2, time.perf_counter_ns())",) * 2,
    "nothing": ("_dropped(image * 2)",) * 2,
}
MODULES = """
import dataclasses, time

def _dropped(tensor):
    pass

@dataclasses.dataclass
class _Scored:
    image: torch.Tensor
    score: int

class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, image):
        self.total += {}
        return image * 2

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, image):
        return image * {}

class Guard(torch.nn.Module):
    def forward(self, image):
        return image * 2

    def validate(self, image: torch.Tensor):
        assert (image * 2).isfinite().all()
"""


def library(side):
    """Return the source before the edit, for 0, or after it."""
    modules = MODULES.format(*[(1, "self.weight"), (2, "self.weight.detach()")][side])
    returning = (EDITS | UNCHANGED | NOT_COMPARABLE).items()
    functions = (f"def {name}(image):\n    return {pair[side]}\n" for name, pair in returning)
    return "\n".join([(BEFORE, AFTER)[side], modules, *functions])


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    root = tmp_path_factory.mktemp("gate") / "a checkout"
    source = root / "src" / "tints" / "__init__.py"
    source.parent.mkdir(parents=True)
    source.write_text(library(0))
    with contextlib.chdir(root):
        git("init")
        git("add", ".")
        git("commit", "-m", "Before")
        source.write_text(library(1))
        yield root


STATUSES = {
    **dict.fromkeys(["mended", "wrong_there", "deliberate", "Guard", *UNCHANGED], 0),
    **dict.fromkeys(["flipped", "option", "narrowed", *EDITS, "Counter", "Scale"], 1),
    **dict.fromkeys(["new", *NOT_COMPARABLE], 3),
}


@pytest.fixture(scope="module")
def checked(checkout, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text(
        "workers: {count: 1}\n"
        "timing: {cpu_threads: 1, min_samples: 1}\n"
        "devices: {emulated-mps: {work_gb: 0.001}}  # so no large shapes\n"
        "accepted: [{op: '*.deliberate', reason: it is meant}]"
    )
    request = SweepRequest(device="emulated-mps", library="tints", settings=(Setting.PLAIN,))
    before = files_in(checkout)
    found = check_ops(list(STATUSES), request, load_config(config), "HEAD")
    assert files_in(checkout) == before
    return dict(zip(STATUSES, found, strict=True))


@pytest.mark.parametrize("op", STATUSES)
def test_only_a_true_fix_passes(checked, op):
    text = text_of(checked[op])
    assert status(checked[op]) == STATUSES[op], text
    assert ("No output or gradient changed" in text) == (STATUSES[op] == 0)
    assert ("**The results differ**" in text) == (STATUSES[op] == 1)
    assert bool(checked[op].findings) == (op == "deliberate")


def test_a_failure_outranks_what_is_unknown(checked):
    assert status(*checked.values()) == 1


def test_it_says_what_changed(checked):
    commit = git("rev-parse", "HEAD")[:8]
    assert f"at {commit}`, to `unknown at {commit} with uncommitted edits`" in text_of(checked["mended"])
    assert "| base | fails → " in text_of(checked["flipped"])
    assert "here it raises `NameError" in text_of(checked["narrowed"])
    assert "accepted: `it is meant`" in text_of(checked["deliberate"])
    assert "`result` was `True` and is `False`" in text_of(checked["truth"])
    assert "`image` differs" in text_of(checked["begins_to_write"])
    assert "`module.total` differs" in text_of(checked["Counter"])
    assert "Not compared at base: `a part of the result cannot be compared" in text_of(checked["closure"])


def test_a_finding_counts_unless_it_is_accepted_or_torchs(checked):
    unaccepted = dataclasses.replace(checked["deliberate"], accepted={})
    in_torch = [replace(finding, owner="torch") for finding in unaccepted.findings]
    assert status(unaccepted) == 1
    assert status(dataclasses.replace(unaccepted, findings=in_torch)) == 0


def text_of(checked):
    return TEMPLATES.render("check", checked=checked)


def status(*checked):
    try:
        return exit_status(checked)
    except AuditError as error:
        return error.exit_status


@pytest.mark.parametrize(
    ("against", "library", "message"),
    [
        ("mian", "tints", "no git ref here"),
        ("--all", "tints", "no git ref here"),
        ("x" * 5000, "tints", "no git ref here"),
        ("", "tints", "is empty"),
        ("HEAD", "kornia", "holds no kornia package. Run this in a checkout"),
    ],
    ids=["typo", "option", "long", "empty", "other library"],
)
def test_a_bad_ref_is_refused(checkout, against, library, message):
    with pytest.raises(InputError, match=message), other_checkout(against, library):
        pass
