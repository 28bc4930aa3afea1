"""Runs a call in one setting, and judges it against the plain call. A fault on the CPU too still counts."""

import functools
import re
import traceback
from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.protocol import aten_facts, error_kinds
from auditbot.protocol.messages import Trying, TrySetting, answer_to
from auditbot.records.cases import FAMILIES, OWN_INPUT, Case, Setting
from auditbot.records.causes import Cause
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import NO_SIBLING, NOT_FINITE, Fault, Measurement
from auditbot.records.verdicts import ABOUT_VALUES, PASS, Difference, Reason, Unknown
from auditbot.worker import documented
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared, Refused
from auditbot.worker.judge.numbers import (
    HALF_A_PIXEL,
    NOISY_RUNS,
    NotComparable,
    explain,
    scale_of,
    with_noise,
)
from auditbot.worker.judge.outputs import Comparison, excused, judge_on_device, pairs_of, unsteady_parts
from auditbot.worker.judge.results import Part, Result, result_of
from auditbot.worker.judge.shadow import shadowed
from auditbot.worker.measure.origins import aten_ops_of, kind_by_arguments
from auditbot.worker.measure.probe import cpu_failure, fault_of
from auditbot.worker.settings.backward import Backward
from auditbot.worker.settings.inputs import STRIP, WIDE
from auditbot.worker.settings.layout import ChannelsLast, Strided
from auditbot.worker.settings.lines import Lines, Moved
from auditbot.worker.settings.precision import Autocast, HalfPrecision
from auditbot.worker.settings.rules import Observed, SettingRules, Variant
from auditbot.worker.settings.side_arguments import SideArguments, is_promised

RULES: dict[Setting, SettingRules] = {
    Setting.FLOAT16: HalfPrecision(torch.float16),
    Setting.BFLOAT16: HalfPrecision(torch.bfloat16),
    Setting.AUTOCAST: Autocast(),
    Setting.BACKWARD: Backward(),
    Setting.STRIDED: Strided(),
    Setting.CHANNELS_LAST: ChannelsLast(),
    Setting.SIDE_ARGUMENTS: SideArguments(),
}
_ABOUT_DTYPES = re.compile(r"\b(half|b?float16|dtypes?)\b|scalar ?type|input type|HalfTensor", re.IGNORECASE)


def try_setting(job: TrySetting, bench: Bench) -> Measurement:
    rules = RULES[job.case.setting]
    faults: dict[tuple[Cause, str | None], Fault] = {}
    by_input: dict[str, Reason | None] = {}
    doubt: Unknown | None = Unknown(Reason.NOT_APPLICABLE)
    for variant in rules.variants(Lines.of(job.case), job, bench):
        observed = _VariantTrial(rules, variant, bench).run(job)
        # The call's own input decides the outcome. Doubts about special inputs stay in `by_input`.
        if not by_input or (observed.doubt and observed.doubt.code == Reason.MACHINE):
            doubt = observed.doubt
        by_input.setdefault(variant.inputs or OWN_INPUT, _why_not_passed(observed))
        if observed.doubt and observed.doubt.code == Reason.DIED:
            break
        if fault := observed.fault:
            faults.setdefault((Cause.of_fault(fault), fault.minor), fault)
            if fault.ended_the_call or fault.case == job.fatal or not bench.device.is_healthy():
                break  # Other inputs would meet the same error.
    measured = replace(answer_to(job), on_device=not doubt or doubt.code in ABOUT_VALUES, by_input=by_input)
    return measured.with_faults(list(faults.values()), doubt)


def _why_not_passed(observed: Observed) -> Reason | None:
    fault = observed.fault
    if fault and fault.minor in (None, NO_SIBLING):
        return Reason.NOT_JUDGED if fault.assertion or fault.difference else Reason.HIDDEN
    return observed.doubt.code if observed.doubt else None


@functools.lru_cache(maxsize=32)
def _result_on_cpu(case: Case, seed: int, bench: Bench) -> Result | Unknown:
    """Return the result, or why there is none. All settings of a call share those of its plain cases."""
    try:
        return result_of(case, CPU, seed, bench)
    except CASE_ERRORS as error:
        return cpu_failure(error)


def _unknown(code: Reason, detail: str = "") -> Observed:
    return Observed(doubt=Unknown(code, detail))


def _flips_a_few(found: Part, expected: Part) -> bool:
    ours, right = found.value, expected.value
    if not isinstance(ours, Tensor) or not isinstance(right, Tensor):
        return False
    return bool(((right == 0) | (right == 1)).all() and (ours != right).sum() < right.numel() / 4)


class _VariantTrial:
    def __init__(self, rules: SettingRules, variant: Variant, bench: Bench) -> None:
        self._rules, self._variant, self._bench = rules, variant, bench
        self._case, self._reference = variant.write(variant.plain), variant.write_reference(variant.plain)
        self._is_half = variant.dtype != torch.float32
        self._changes_dtypes = self._is_half or variant.side_argument is not None
        self._limits = variant.limits or bench.config.values

    def run(self, job: TrySetting) -> Observed:
        plain_case = self._variant.plain.written()
        if self._case == plain_case:
            return _unknown(Reason.NOT_APPLICABLE)
        plain = self._on_cpu(plain_case)  # First, since an invalid input can upset a GPU.
        if isinstance(plain, Unknown):
            return Observed(doubt=plain)
        if not plain.is_finite:
            return _unknown(Reason.OTHER, "the plain call is not finite")
        self._bench.announce(Trying(self._case, self._unpromised()))
        device_type = CPU if self._case == job.fatal else self._bench.device.type
        if job.watch_kernels and device_type != CPU:
            shadowed(self._case, 0, self._bench)
        observed = self._observe(device_type)
        if device_type == CPU and (
            not observed.fault or observed.fault.difference or observed.fault.assertion
        ):
            return _unknown(Reason.DIED)  # Only an error explains the device's death.
        if not (found := observed.fault):
            return observed
        if (
            self._case.random
            and KINDS[found.kind].may_be_chance
            and not self._always_shows(found, device_type)
        ):
            # An error that some seeds raise is no doubt about values: the call did not always end.
            code = Reason.NOT_JUDGED if found.kind == "wrong-result" else Reason.OTHER
            return _unknown(code, f"only some seeds show it: {found.error}")
        on_cpu = self._observe(CPU).fault
        is_shared = on_cpu is not None and (on_cpu.kind, on_cpu.culprit) == (found.kind, found.culprit)
        if not self._works_before(CPU if is_shared else device_type, exactly=bool(found.difference)):
            return _unknown(Reason.OTHER, "it goes wrong without this setting too")
        named = replace(found, inputs=self._variant.inputs, inputs_in_words=self._variant.plain.in_words)
        fault = self._located(replace(named, on_cpu_too=is_shared, case=self._case))
        if isinstance(fault, Unknown):
            return Observed(doubt=fault)
        return Observed(replace(fault, minor=fault.minor or self._why_minor(fault)), observed.doubt)

    def _on_cpu(self, case: Case, seed: int = 0) -> Result | Unknown:
        return _result_on_cpu(replace(case, setting=Setting.PLAIN), seed, self._bench)

    def _always_shows(self, fault: Fault, device_type: str) -> bool:
        seeds = range(1, self._bench.config.sweep.seeds)
        others = (self._observe(device_type, seed).fault for seed in seeds)
        return all(other and other.kind == fault.kind for other in others)

    def _works_before(self, device_type: str, *, exactly: bool) -> bool:
        """Tell whether the device is right without this setting. If not, that is the cause to report."""
        before = self._variant.write_before(self._variant.plain)
        try:
            found = result_of(before, device_type, 0, self._bench)
        except CASE_ERRORS:
            return False
        if before == self._variant.plain.written() and isinstance(plain := self._on_cpu(before), Result):
            verdict = judge_on_device(before, 0, plain, found, self._bench)
            return (verdict == PASS if exactly else not verdict.wrong) and found.is_finite
        if exactly and self._variant.side_argument:
            return self._compare(found, 0) == Observed()
        return found.is_finite

    def _observe(self, device_type: str, seed: int = 0) -> Observed:
        try:
            found = result_of(self._case, device_type, seed, self._bench)
        except CASE_ERRORS as error:
            return self._after_error(error, device_type, seed)
        observed = self._rules.judge(self._variant, found, lambda: self._compare(found, seed))
        if observed.fault and self._case.random_weights:  # Untrained layers may overflow.
            return _unknown(Reason.NOT_JUDGED, f"its weights are random, and {observed.fault.error}")
        return observed

    def _compare(self, found: Result, seed: int) -> Observed:
        if self._case.random_weights and found.is_finite:
            return _unknown(Reason.RANDOM_VALUES, "its weights are random")
        if self._is_half and self._agrees_with_the_plain_call(found, seed):
            return Observed()  # It is right, so the run on rounded inputs is spared.
        expected = self._on_cpu(self._reference, seed)
        if isinstance(expected, Unknown) or (self._is_half and not expected.is_finite):
            return _unknown(Reason.NOT_JUDGED, "there is no finite float32 result to compare with")
        unsteady = functools.cache(lambda: unsteady_parts(expected, self._reference, seed, self._bench))
        if fault := self._not_finite(found, expected, unsteady):
            return Observed(fault)
        # Half precision draws other numbers from the same state.
        is_random = not found.drew_the_same_as(expected) or (self._is_half and self._case.random)
        comparison = Comparison(
            self._comparable(found),
            self._comparable(expected),
            self._limits,
            doubt=Unknown(Reason.RANDOM_VALUES) if is_random or self._case.random_weights else None,
            unsteady=unsteady,
            other_runs=functools.cache(lambda: self._with_noise(expected, seed)),
            excuse=self._excuse,
        )
        verdict = excused(comparison.verdict(), self._case)
        if verdict.wrong:
            return Observed(self._far_off(verdict.wrong))
        # A doubt such as rounding closes an issue about NaN, so it must not stand for a part with NaN.
        if name := next(
            (name for name, (ours, _) in comparison.differing.items() if not ours.is_finite), None
        ):
            return _unknown(Reason.NOT_JUDGED, f"{name} has NaN or inf, which may be no fault")
        return Observed(doubt=verdict.unknown)

    def _agrees_with_the_plain_call(self, found: Result, seed: int) -> bool:
        plain = self._on_cpu(self._variant.plain.written(), seed)
        if isinstance(plain, Unknown) or not found.is_finite:
            return False
        return not Comparison(self._comparable(found), self._comparable(plain), self._limits).differing

    def _comparable(self, result: Result) -> Result:
        return result.with_parts(Part.in_float32) if self._changes_dtypes else result

    def _not_finite(self, found: Result, expected: Result, unsteady: Callable[[], set[str]]) -> Fault | None:
        """Find a part with NaN or inf whose right values would fit its dtype."""
        for name, (ours, theirs) in pairs_of(found, expected).items():
            value, right = ours.value, theirs.value
            if not isinstance(value, Tensor) or not isinstance(right, Tensor) or ours.is_finite:
                continue
            dtype = value.dtype if ours.is_tensor else self._variant.dtype
            would_fit = right.isfinite().all() and scale_of(right) < torch.finfo(dtype).max / 2
            if would_fit and name not in unsteady():
                tensor = name if ours.is_tensor else f"torch.tensor({name})"
                assertion = f"assert {tensor}.isfinite().all()"
                return Fault(kind="wrong-result", error=f"{name} {NOT_FINITE}", assertion=assertion)
        return None

    def _with_noise(self, expected: Result, seed: int) -> list[Result]:
        """Return the reference, and runs of it whose inputs and weights moved as rounding moves them."""
        generator, size = torch.Generator().manual_seed(0), self._limits.input_noise

        def noisy_input(moved: Moved, run: int) -> str | None:
            draw = f"torch.randn(t.shape, generator=torch.Generator().manual_seed({run}))"
            return f"(lambda t: t * (1 + {size} * {draw}))({moved.source})" if moved.is_float else None

        def noisy_weights(prepared: Prepared) -> None:
            module = prepared.variables.get("module")
            for weight in module.parameters() if isinstance(module, nn.Module) and self._is_half else ():
                weight.data = with_noise(weight.data, self._limits, generator)

        lines = (
            self._variant.plain.with_values(functools.partial(noisy_input, run=n)) for n in range(NOISY_RUNS)
        )
        try:
            cases = map(self._variant.write_reference, lines)
            runs = [expected, *(result_of(case, CPU, seed, self._bench, noisy_weights) for case in cases)]
        except CASE_ERRORS:
            raise NotComparable("the call fails with noise on its inputs") from None
        return list(map(self._comparable, runs))

    def _excuse(self, name: str, found: Part, expected: Part) -> Unknown | None:
        """Return what may explain a part that differs, beyond what noise on the inputs shows."""
        is_a_layout = FAMILIES.get(self._case.setting) == "layout"
        if is_a_layout and self._case.random and self._aten_ops & aten_facts.DRAW_IN_MEMORY_ORDER:
            return Unknown(Reason.RANDOM_VALUES)
        value, right, dtype = found.value, expected.value, torch.finfo(self._variant.dtype)
        are_numbers = isinstance(value, Tensor) and isinstance(right, Tensor)
        if self._is_half and isinstance(right, Tensor) and right.is_floating_point():
            if scale_of(right) >= dtype.max / 2:
                return Unknown(Reason.NOT_JUDGED, f"{name} is too large for {dtype.dtype}")
            if scale_of(right) < dtype.eps:  # Beside inputs of about 1, so small a result is all rounding.
                return Unknown(Reason.ROUNDING, f"{name} is too small for {dtype.dtype}")
        is_reshaped = not are_numbers or getattr(value, "shape", None) != getattr(right, "shape", None)
        # A value near a threshold flips a few pixels of a mask. In a wide image, wrong coordinates do that.
        flips_a_few = not is_reshaped and _flips_a_few(found, expected)
        may_flip = is_reshaped or (flips_a_few and self._variant.plain.name not in (STRIP, WIDE))
        if self._is_half and may_flip and self._aten_ops & aten_facts.SELECT_BY_VALUE:
            return Unknown(Reason.ROUNDING, f"a threshold may decide what {name} holds")
        choices = aten_facts.LEAVE_A_CHOICE | (aten_facts.DEPEND_ON_TIES if self._is_half else set())
        if self._is_half and isinstance(right, Tensor) and right.dtype == torch.int64:
            choices |= aten_facts.RETURN_PLACES.keys()  # It may hold the place of one of several minima.
        return Unknown(Reason.OPEN_CHOICE, name) if self._aten_ops & choices else None

    @functools.cached_property
    def _aten_ops(self) -> set[str]:
        return aten_ops_of(self._reference, self._bench)

    def _far_off(self, wrong: Difference) -> Fault:
        rounding = "rounding the inputs in float32" if self._limits == HALF_A_PIXEL else "rounding the inputs"
        error = explain(wrong, beside=f"{rounding} moves it by")
        if self._reference == self._case:  # Its reproducer compares the device with the CPU.
            return Fault(kind="wrong-result", error=error, difference=wrong)
        options = ["check_dtype=False"] if self._changes_dtypes else []
        assertion = wrong.assertion(wrong.output, wrong.in_the_reference or "expected", *options)
        return Fault(
            kind="wrong-result", error=error, difference=wrong, reference=self._reference, assertion=assertion
        )

    def _after_error(self, error: BaseException, device_type: str, seed: int) -> Observed:
        if isinstance(error, Refused):
            return Observed(doubt=error.why)
        text = error_kinds.describe(error)
        if self._variant.may_be_refused and _ABOUT_DTYPES.search(text):
            return _unknown(Reason.NOT_APPLICABLE, f"it refuses mixed dtypes, as torch does: {text}")
        if observed := self._rules.judge_error(self._variant, text, self._reference_runs):
            return observed
        if self._is_half and self._case.setting != Setting.BACKWARD and not self._reference_runs():
            return _unknown(Reason.NOT_APPLICABLE, f"rounding makes the input itself invalid: {text}")
        kind = error_kinds.classify_error(error)
        is_about_dtypes = self._is_half and _ABOUT_DTYPES.search(text) and not error_kinds.named_kernel(text)
        if is_about_dtypes and kind in ("crash", "missing-op") and "inplace" not in text.replace("-", ""):
            kind = "unsupported-dtype"
        if kind == "crash" and device_type != CPU and self._bench.device.is_healthy():
            kind = kind_by_arguments(self._case, seed, self._bench) or kind
        on_cpu = self._on_cpu(self._case, seed) if kind == "crash" else None
        is_shared = isinstance(on_cpu, Unknown) and on_cpu.detail == text
        fault = fault_of(error, kind, self._case, self._bench, on_cpu_too=is_shared)
        if isinstance(fault, Unknown):
            return Observed(doubt=fault)
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_own_check = self._bench.source.file_of(last.filename) and re.match("raise|assert", last.line or "")
        # Under autocast a check gets float32, and fails for its own arithmetic unless it asks about autocast.
        is_refusal = is_own_check and (not self._case.context or "autocast" in text.lower())
        if is_refusal and not self._variant.side_argument:
            return Observed(replace(fault, minor="the library refuses it with a check of its own"))
        if re.search(r"derivative for .* is not implemented", text):
            return Observed(replace(fault, minor="torch has no derivative for that step"))
        return Observed(fault)

    def _reference_runs(self) -> bool:
        return isinstance(self._on_cpu(self._reference), Result)

    def _located(self, fault: Fault) -> Fault | Unknown:
        """Blame the line that first goes wrong."""
        case, bench, frames = self._case, self._bench, fault.frames
        if self._variant.side_argument:  # The op that takes the argument answers for it.
            return replace(fault, culprit=next(filter(bench.source.can_be_blamed, frames), fault.culprit))
        may_be_torchs = KINDS[fault.kind].may_be_a_kernels and not (fault.on_cpu_too or fault.minor)
        can_shadow = may_be_torchs and bench.device.is_healthy()
        if can_shadow and (kernel := shadowed(case, 0, bench).kernel_showing(fault.kind)):
            fault = replace(fault, aten_op=fault.aten_op or kernel.name, in_kernel=True)
        # Where mixed dtypes raise for their values, the cast that spoilt those is to blame.
        if fault.minor or (frames and not self._variant.may_be_refused):
            return fault
        found = self._rules.located(self._variant, fault, bench)
        if isinstance(found, Unknown):
            return found
        return replace(found, culprit=bench.source.innermost_culprit(found.frames))

    def _unpromised(self) -> str | None:
        """Return why a side argument is no fault of the op's, unless its documentation accepts it."""
        argument = self._variant.side_argument
        if not argument or is_promised(self._case, argument):
            return None
        takes_a_device = "device" in self._case.form.arguments and not self._is_half
        return "it takes a device, and does not move this argument there" if takes_a_device else NO_SIBLING

    def _why_minor(self, fault: Fault) -> str | None:
        if self._variant.side_argument:
            return self._unpromised()
        if (
            self._case.context
            and fault.trouble
            and documented.leaves_it_to_autocast(fault.trouble.frame, self._bench)
        ):
            return "a comment in its code leaves that step to autocast"
        named_by = self._rules.named_by
        if named_by and documented.states_a_limit(named_by, self._case, fault.frames, self._bench):
            return "its documentation states such a limit"
        return None
