"""A wrong part of a result is caught, whatever its type and in every setting. A right one passes."""

import importlib
import random
import sys
import textwrap

import pytest
import torch
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.engine.findings import Symptom, _reproducer
from auditbot.protocol.library_source import LibrarySource
from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import OWN_INPUT, Case, Setting
from auditbot.records.causes import Cause, verdict_on
from auditbot.records.findings import Evidence
from auditbot.records.verdicts import Reason
from auditbot.worker.bench import Bench
from auditbot.worker.measure.probe import probe
from auditbot.worker.settings.trial import try_setting
from tests.support.results import OBSTACLES, ODD_TYPES, RESULT_TYPES, library_with

CONFIG = with_request(load_config(), SweepRequest(device="emulated-mps"))
# How an op can tell that it runs in each setting.
IN_SETTING = {
    Setting.PLAIN: "image.is_mps",
    Setting.FLOAT16: "image.dtype == torch.float16",
    Setting.BFLOAT16: "image.dtype == torch.bfloat16",
    Setting.AUTOCAST: "torch.is_autocast_enabled(image.device.type)",
    Setting.STRIDED: "not image.is_contiguous()",
    Setting.CHANNELS_LAST: "not image.is_contiguous()",
}
BUILD = "image = torch.rand(2, 3, 4, 6).to(device)\nmodule = whole.Op().to(device)"
CASE = Case(
    op="whole.Op",
    placement="to",
    shape="base",
    imports="import torch\nimport whole",
    setup=BUILD,
    invocation="module(image)",
)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Return what writes a library around the body of a `forward`, and measures it in a setting."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for other_gpu in (torch.cuda, torch.xpu):  # As in a worker: seeding them formats the whole stack.
        monkeypatch.setattr(other_gpu, "manual_seed_all", lambda seed: None)

    def measured(body, setting=Setting.PLAIN, **fields):
        path = tmp_path / "whole.py"
        path.write_text(library_with(body))
        sys.modules.pop("whole", None)
        importlib.invalidate_caches()
        bench = Bench(EmulatedMps(), LibrarySource(str(path), ()), CONFIG, lambda *_: None)
        case = replace(CASE, setting=setting, **fields)
        return (
            probe(case, bench, seeds=2) if setting == Setting.PLAIN else try_setting(TrySetting(case), bench)
        )

    return measured


def wrong_results(measured):
    return [fault for fault in measured.faults if fault.kind == "wrong-result" and not fault.minor]


def run_reproducer(measured):
    [fault] = wrong_results(measured)
    evidence = Evidence(op=CASE.op, placement=CASE.placement, shape=CASE.shape, fault=fault)
    symptom = Symptom(kind=fault.kind, culprit="", location=None, case=CASE, evidence=evidence, sightings=())
    with EmulatedMps().active():
        exec(_reproducer(symptom, "mps"), {})


@pytest.mark.parametrize("setting", IN_SETTING)
@pytest.mark.parametrize("body", RESULT_TYPES.values(), ids=RESULT_TYPES)
def test_a_wrong_result_fails_and_a_right_one_passes(measure, body, setting):
    broken = measure(f"is_wrong = {IN_SETTING[setting]}\n{body}", setting)
    assert len(wrong_results(broken)) == 1, broken
    with pytest.raises(AssertionError):
        run_reproducer(broken)

    sound = measure(f"is_wrong = False\n{body}", setting)
    assert (wrong_results(sound), sound.code) == ([], None)
    run_reproducer(broken)  # It passes once the bug is fixed.


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@pytest.mark.parametrize("setting", [Setting.PLAIN, Setting.FLOAT16])
@pytest.mark.parametrize(
    "body",
    [
        "return (image * gain).masked_fill(image > 0.5, -1e4)",
        "return (image * gain).cpu().to(torch.float8_e4m3fn)",
        "return torch.quantize_per_tensor((image * gain).float().cpu(), 0.1, 0, torch.quint8)",
        "return Mangled(image * gain)",
        "self._fitted = image * gain",
        "out = Batch(image=image)\nout.extra = image * gain\nreturn out",
        "out = image * 2\nout.scale = gain\nreturn out",
        "self.layer.bias.grad = torch.ones_like(self.layer.bias) * gain",
        "return collections.OrderedDict.fromkeys('ab' if gain else 'ba')",
        "return (1 / len(row) * row * gain if n else 1 / n for n, row in zip((1, 0), image))",
        "return image * gain + float(np.random.rand())",
    ],
)
def test_a_wrong_value_is_found_in_a_rarer_place(measure, body, setting):
    assert wrong_results(measure(f"gain = 0 if {IN_SETTING[setting]} else 2\n{body}", setting))
    sound = measure(f"gain = 2\n{body}", setting)
    assert (wrong_results(sound), sound.code) == ([], None)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return image.flatten().argsort(descending=image.is_mps)", Reason.OPEN_CHOICE),
        ("if image.is_cpu:\n    self.total = image.sum()", Reason.UNREADABLE),
        ("return np.ma.array(image.cpu().numpy(), mask=image.is_mps)", Reason.UNREADABLE),
        ("return types.SimpleNamespace(f=lambda: image * image.is_mps)", Reason.UNREADABLE),
        ("return types.SimpleNamespace(f=functools.partial(abs, image * image.is_mps))", Reason.UNREADABLE),
        ("self.sums = {'float32': image.sum() * image.is_mps}\nreturn image * 2", Reason.UNREADABLE),
        ("self.later = lambda: image * image.is_mps\nreturn image * 2", Reason.UNREADABLE),
        # These are right.
        ("return {} if image.is_cpu else {image.device: image}", Reason.UNREADABLE),
        ("return {str(image.device): image * 2}", Reason.UNREADABLE),
        ("return {image.sum(): image * 2}", Reason.UNREADABLE),
        ("return image * 2, Unloaded(a=1)", Reason.UNREADABLE),
        ("return image.cpu().numpy().astype('>f4')", Reason.UNREADABLE),
        ("return {'image': image * 2, 'on_gpu': not image.is_cpu}", Reason.NOT_JUDGED),
        ("return image.to_sparse()", Reason.NOT_EMULATED),
    ],
)
def test_what_the_judge_cannot_settle_neither_passes_nor_fails(measure, body, code):
    measured = measure(body)
    assert (measured.outcome, measured.code) == ("unknown", code), measured


@pytest.mark.parametrize(
    "on_device",
    [
        "image.detach() * 26 - image * 25",
        "image.detach() + (image - image.detach()).flip(-1)",  # A plain sum would hide it.
        "image.detach() + (image - image.detach()) * 1.02",
        "image.detach()",
    ],
)
def test_a_wrong_gradient_in_a_branch_for_the_device_fails(measure, on_device):
    measured = measure(f"return {on_device} if image.is_mps else image * 1", Setting.BACKWARD)
    assert len(wrong_results(measured)) == 1, measured
    with pytest.raises((AssertionError, RuntimeError), match=r"not close|does not require grad"):
        run_reproducer(measured)
    assert measure("return image * 1", Setting.BACKWARD).outcome == "pass"
    run_reproducer(measured)


def test_a_finite_gradient_in_float16_is_no_pass(measure):
    body = "return image.detach() + (image - image.detach()).flip(-1) if image.itemsize == 2 else image * 1"
    assert measure(body, Setting.BACKWARD).by_input == {
        OWN_INPUT: None,
        "its input in float16": Reason.ROUNDING,
    }


def test_a_wrong_gradient_of_a_complex_output_fails(measure):
    body = "wide = image.float()\nreturn wide * 2, torch.complex(wide, {})"
    assert wrong_results(measure(body.format("wide.detach() if image.is_mps else wide"), Setting.BACKWARD))
    assert measure(body.format("wide"), Setting.BACKWARD).outcome == "pass"


def test_a_wrong_result_with_a_side_argument_on_the_cpu_is_seen(measure):
    body = "return image * (gain.to(image.device) if gain.device == image.device else 0)"
    call = {"setup": f"{BUILD}\ngain = torch.rand(1).to(device)", "invocation": "module(image, gain)"}
    assert measure(body, Setting.SIDE_ARGUMENTS, **call).faults[0].difference
    assert measure("return image * gain.to(image)", Setting.SIDE_ARGUMENTS, **call).outcome == "pass"


@pytest.mark.parametrize("setting", [Setting.PLAIN, Setting.FLOAT16, Setting.STRIDED])
@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return image * 2, time.perf_counter_ns() % 10**9", Reason.UNSTEADY),
        ("return {'took': time.perf_counter() - START, 'id': str(uuid.uuid4())}", Reason.UNSTEADY),
        ("self.last_call = uuid.uuid4()\nreturn image * 2", Reason.UNSTEADY),
        ("return image.new_empty(100_000)", Reason.UNSTEADY),
        ("return lambda: image * 2", Reason.UNREADABLE),
        ("return image * 2, io.BytesIO()", Reason.UNREADABLE),
        ("return itertools.repeat(1)", Reason.UNREADABLE),
    ],
)
def test_what_cannot_be_compared_is_no_finding(measure, body, code, setting):
    measured = measure(body, setting)
    assert wrong_results(measured) == []
    assert measured.code == code or "empty" in body  # Fresh memory may hold anything, zeros too.


@pytest.mark.parametrize("setting", [Setting.PLAIN, Setting.FLOAT16])
@pytest.mark.parametrize(
    "body",
    [
        "return str(image.device), image.device, {image.device}, image.type(), repr(object())",
        "return self",
        "self._cache = {(image.device, image.dtype): image * 2}\nreturn image * 2",
    ],
)
def test_a_result_may_say_where_it_is(measure, body, setting):
    assert measure(body, setting).outcome == "pass"


@pytest.mark.parametrize(("inputs", "outcome"), [((), "unknown"), (("image",), "fail")])
def test_a_number_may_depend_on_the_device_only_if_the_call_is_asked_about_that(measure, inputs, outcome):
    form = replace(CASE.form, arguments=(*inputs, "device"), inputs=inputs)
    assert measure("return -1 if image.is_cpu else 1536", form=form).outcome == outcome


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(("factor", "outcome"), [(1, "pass"), (0, "fail")])
def test_complex_numbers_in_half_precision_are_compared(measure, factor, outcome):
    body = f"self.z = torch.complex(image, image * ({factor} if image.itemsize == 2 else 1))\nreturn self.z"
    measured = measure(body, Setting.FLOAT16)
    assert (measured.outcome, len(measured.faults)) == (outcome, len(wrong_results(measured)))


@pytest.mark.parametrize("step", ["unique_consecutive(return_inverse=True)", "min(-1)"])
def test_ties_that_half_precision_makes_are_no_finding(measure, step):
    body = f"return (image / 1000 + 1).{step}[1]"
    assert measure(body, Setting.BFLOAT16).code == Reason.OPEN_CHOICE


def test_an_unsteady_part_does_not_excuse_another(measure):
    assert wrong_results(measure("return uuid.uuid4().hex, image * image.is_mps"))


@pytest.mark.parametrize("seed", range(40))
def test_a_failing_case_never_passes_because_its_judging_is_blocked(measure, seed):
    chance = random.Random(seed)
    setting, value = chance.choice(list(IN_SETTING)), chance.choice(["0", "torch.nan"])
    bug = f"is_wrong = {IN_SETTING[setting]}\nout = image * ({value} if is_wrong else 2)"
    [fault] = wrong_results(measure(f"{bug}\nreturn out", setting))
    cause = Cause.of_fault(fault)

    obstacles = chance.sample(list(OBSTACLES.values()), chance.randint(1, 3))
    blocked = measure("\n".join([bug, *obstacles, f"return {chance.choice(ODD_TYPES)}"]), setting)
    for inputs in ("", OWN_INPUT):
        assert verdict_on(cause, [blocked], inputs=inputs).outcome != "pass", blocked
    assert verdict_on(cause, [measure("return image * 2", setting)], inputs=OWN_INPUT).outcome == "pass"


def test_a_nan_is_gone_once_all_is_finite_although_the_values_are_random(measure):
    body = "return image * torch.rand(image.element_size()).mean() * {}"
    broken = measure(
        body.format("(torch.nan if image.dtype == torch.float16 else 1)"), Setting.FLOAT16, random=True
    )
    mended = measure(body.format(1), Setting.FLOAT16, random=True)
    assert mended.code == Reason.RANDOM_VALUES
    assert verdict_on(Cause.of_fault(broken.faults[0]), [mended]).outcome == "pass"


def test_a_comparison_with_the_cpu_does_not_promise_a_result_on_it(measure):
    body = textwrap.dedent('''\
        """Double it, much faster than on the CPU."""
        return image.cpu() * 2''')
    measured = measure(body, form=replace(CASE.form, method="forward", inputs=("image",)))
    assert [fault.kind for fault in measured.faults] == ["device-placement"]


def test_a_half_gradient_that_overflows_on_its_way_fails_if_the_true_one_is_small(measure):
    measured = measure("return (image - image.flip(-1)).float() * 1e6", Setting.BACKWARD)
    assert [fault.error for fault in measured.faults] == ["a gradient is not finite"]
