"""Runs a call in one setting, and judges it against the plain call. A fault on the CPU too still counts."""

import functools
import inspect
import re
import traceback

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.config.schema import ValuesConfig
from auditbot.protocol import aten_facts, error_kinds
from auditbot.protocol.messages import Trying, TrySetting, answer_to
from auditbot.records.cases import FAMILIES, OWN_INPUT, Case, Setting
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement
from auditbot.records.verdicts import Difference, Reason, Unknown
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.signatures import description
from auditbot.worker.judge.numbers import NOISY_RUNS, SAME, NotComparable, Verdict, explain, judge, worst
from auditbot.worker.judge.outputs import Outputs, judge_outputs, outputs_of
from auditbot.worker.judge.shadow import shadowed
from auditbot.worker.measure.origins import (
    calls_any,
    first_wrong_line,
    kind_by_arguments,
    origin_in_backward,
    origin_of,
)
from auditbot.worker.measure.probe import fault_of
from auditbot.worker.settings.lines import Moved
from auditbot.worker.settings.variants import Way, ways

# A setting rounds at every step, so only an error of this share of the largest value is gross.
_GROSS = {torch.float32: 0.05, torch.float16: 0.25, torch.bfloat16: 0.25}
_ABOUT_DTYPES = re.compile(r"\b(half|b?float16|dtypes?)\b|scalar ?type|input type|HalfTensor", re.IGNORECASE)
_ACCEPTS = re.compile(r"\bcpu\b|any device|\bmoved\b|\bcast\b|numpy", re.IGNORECASE)
_LIMIT = re.compile(
    r"\b(not supported|unsupported|overflows?|underflows?|NaN|loses?|cannot|raises?|limited)\b"
)
_NO_GRADIENT = "a decomposition has no gradient where two of its values are equal"
_NAMES_THE_FAMILY = {
    "precision": re.compile(r"float16|half[- ]precision|autocast", re.IGNORECASE),
    "backward": re.compile(r"gradient|differentiable", re.IGNORECASE),
}


def try_setting(job: TrySetting, bench: Bench) -> Measurement:
    faults: dict[object, Fault] = {}
    doubt: Unknown | None = Unknown(Reason.NOT_APPLICABLE)
    accepted = []
    for index, way in enumerate(ways(job, bench)):
        found = _Trial(way, bench).run(watch_kernels=job.watch_kernels)
        if isinstance(found, Fault):
            faults.setdefault((found.kind, found.culprit and found.culprit.function, found.minor), found)
            if found.ended_the_call or not bench.device.is_healthy():
                break  # Other inputs would meet the same error.
        elif way.is_side_argument and not found:
            accepted.append(str(way.inputs))
        # A special input that cannot be judged proves nothing, and takes nothing from the call's own.
        if not index or (isinstance(found, Unknown) and found.code == Reason.MACHINE):
            doubt = found if isinstance(found, Unknown) else None
    ran = not doubt or doubt.code == Reason.NOT_JUDGED
    measured = replace(
        answer_to(job),
        on_device=ran,
        by_input=dict.fromkeys(accepted) and {OWN_INPUT: doubt and doubt.code, **dict.fromkeys(accepted)},
    )
    return measured.with_faults(list(faults.values()), doubt)


@functools.lru_cache(maxsize=32)
def _outputs_on_cpu(case: Case, seed: int, bench: Bench) -> Outputs | str:
    """Return the outputs, or the error. All settings of a call share those of its plain cases."""
    try:
        return outputs_of(case, CPU, seed, bench)
    except CASE_ERRORS as error:
        return error_kinds.describe(error)


class _Trial:
    def __init__(self, way: Way, bench: Bench) -> None:
        self._way, self._bench = way, bench
        self._case, self._reference = way.write(way.plain), way.write_reference(way.plain)

    def _on_cpu(self, case: Case, seed: int = 0) -> Outputs | str:
        return _outputs_on_cpu(replace(case, setting=Setting.PLAIN), seed, self._bench)

    def run(self, *, watch_kernels: bool) -> Fault | Unknown | None:
        plain_case = self._way.plain.written()
        if self._case == plain_case:
            return Unknown(Reason.NOT_APPLICABLE)
        plain = self._on_cpu(plain_case)  # First, since an invalid input can upset a GPU.
        if isinstance(plain, str) or not plain.is_finite:
            return Unknown(
                Reason.FAILS_ON_CPU, plain if isinstance(plain, str) else "the plain call is not finite"
            )
        self._bench.announce(Trying(self._case, self._unpromised() if self._way.is_side_argument else None))
        if watch_kernels:
            shadowed(self._case, 0, self._bench)
        found = self._outcome(self._bench.device.type)
        if not isinstance(found, Fault):
            return found
        if self._case.random and KINDS[found.kind].may_be_chance and not self._shows_with_every_seed(found):
            return Unknown(Reason.NOT_JUDGED, f"only some seeds show it: {found.error}")
        on_cpu = self._outcome(CPU)
        is_shared = isinstance(on_cpu, Fault) and (on_cpu.kind, on_cpu.culprit) == (found.kind, found.culprit)
        if not self._works_before(
            CPU if is_shared else self._bench.device.type, exactly=bool(found.reference)
        ):
            return Unknown(Reason.OTHER, "it goes wrong without this setting too")
        fault = replace(found, on_cpu_too=is_shared)
        fault = self._located(replace(fault, case=self._case, inputs=self._way.inputs))
        return replace(fault, minor=fault.minor or self._why_minor(fault))

    def _shows_with_every_seed(self, fault: Fault) -> bool:
        others = (
            self._outcome(self._bench.device.type, seed) for seed in range(1, self._bench.config.sweep.seeds)
        )
        return all(isinstance(other, Fault) and other.kind == fault.kind for other in others)

    def _works_before(self, device_type: str, *, exactly: bool) -> bool:
        """Tell whether the device is right without this setting. If not, that is the cause to report."""
        before = self._way.write_before(self._way.plain)
        try:
            found = outputs_of(before, device_type, 0, self._bench)
        except CASE_ERRORS:
            return False
        if before == self._way.plain.written() and isinstance(plain := self._on_cpu(before), Outputs):
            verdict = judge_outputs(before, 0, plain, found, self._bench)
            return (verdict == SAME if exactly else not verdict.wrong) and found.is_finite
        return found.is_finite

    def _outcome(self, device_type: str, seed: int = 0) -> Fault | Unknown | None:
        try:
            found = outputs_of(self._case, device_type, seed, self._bench)
        except CASE_ERRORS as error:
            return self._after_error(error, device_type, seed)
        if self._case.random_weights or self._way.is_side_argument:
            return None
        if self._reference == self._case:  # Gradients in float32. An infinite one may be the true one.
            if name := next((name for name, t in found.results.items() if t.isnan().any()), None):
                return self._not_finite(name, f"assert not {name}.isnan().any()")
            if device_type == CPU or self._way.inputs or self._bench.device.predicted:
                return None
        expected = self._on_cpu(self._reference, seed)
        if isinstance(expected, str) or not expected.is_finite:
            return Unknown(Reason.NOT_JUDGED, "there is no finite float32 result to compare with")
        return self._compared(found, expected)

    def _compared(self, found: Outputs, expected: Outputs) -> Fault | Unknown | None:
        ours, theirs, dtype = found.results, expected.results, self._way.dtype
        names = [name for name in theirs if name in ours and theirs[name].is_floating_point()]
        fitting = [
            name
            for name in names
            if theirs[name].abs().max()
            < torch.finfo(ours[name].dtype if ours[name].is_floating_point() else dtype).max / 2
        ]
        if name := next((name for name in fitting if not ours[name].isfinite().all()), None):
            return self._not_finite(name, f"assert {name}.isfinite().all()")
        is_half = dtype != torch.float32
        # Half precision draws other numbers, and rounds weights, which noise on the inputs does not cover.
        is_comparable = found.drew_the_same_as(expected) and not (
            is_half and (self._case.random or found.has_weights)
        )
        verdict = SAME
        if is_comparable and self._case.trusted and not (is_half and self._case.setting == Setting.BACKWARD):
            verdict = worst(self._judge(name, ours[name], theirs[name]) for name in fitting)
        if verdict.wrong and self._reference == self._case:
            return Unknown(
                Reason.NOT_JUDGED, "its gradients differ from the CPU's; a replay can name the kernel"
            )
        if verdict.wrong and calls_any(self._reference, aten_facts.LEAVE_A_CHOICE, self._bench):
            return Unknown(
                Reason.NOT_JUDGED, "it depends on a choice that torch leaves open, such as a sign or a tie"
            )
        if wrong := verdict.wrong:
            return self._far_off(wrong)
        is_cast = (
            is_half and not self._way.inputs and self._case.setting in (Setting.FLOAT16, Setting.BFLOAT16)
        )
        if (
            is_cast
            and names
            and self._way.plain.main
            and all(ours[name].dtype == torch.float32 for name in names)
        ):
            return Fault(
                kind="wrong-result",
                error=f"{names[0]} comes back in float32",
                assertion=f"assert {names[0]}.dtype == {dtype}",
                minor="the result only comes back in a wider dtype",
            )
        return verdict.unknown

    def _judge(self, name: str, found: Tensor, expected: Tensor) -> Verdict:
        dtype = self._way.dtype
        if found.shape != expected.shape and dtype != torch.float32:
            return SAME  # Rounding decides how many points pass a threshold.
        if expected.abs().max() < torch.finfo(dtype).eps:
            return SAME  # Beside inputs of about 1, so small a result is all rounding.
        noise = max(torch.finfo(dtype).eps / 2, self._bench.config.values.input_noise)
        limits = ValuesConfig(
            error_factor=10, min_error=_GROSS[dtype], min_wrong_share=0.05, input_noise=noise
        )

        def noisy(seed: int) -> Tensor:
            def with_noise(moved: Moved) -> str | None:
                draw = f"torch.randn({moved.shape}, generator=torch.Generator().manual_seed({seed}))"
                return f"({moved.source}) * (1 + {noise} * {draw})" if moved.is_float else None

            run = self._on_cpu(self._way.write_reference(self._way.plain.with_values(with_noise)))
            if isinstance(run, str) or name not in run.tensors:
                raise NotComparable("the call fails with noise on its inputs")
            return run.tensors[name]

        return judge(
            name,
            found.to(expected.dtype),
            expected,
            limits,
            lambda: [expected, *map(noisy, range(NOISY_RUNS))],
        )

    def _not_finite(self, name: str, assertion: str) -> Fault:
        what = "a gradient" if self._case.setting == Setting.BACKWARD else name
        return Fault(kind="wrong-result", error=f"{what} is not finite", assertion=assertion)

    def _far_off(self, wrong: Difference) -> Fault:
        name, tolerance = wrong.output, (wrong.device_error or wrong.scale) / 2
        expected = name.replace("result", "expected", 1)
        return Fault(
            kind="wrong-result",
            error=explain(wrong).replace("the CPU is off by", "rounding the inputs moves it by"),
            difference=wrong,
            reference=self._reference,
            assertion=f"torch.testing.assert_close({name}.float(), {expected}, rtol=0, atol={tolerance:.3g})",
        )

    def _after_error(self, error: BaseException, device_type: str, seed: int) -> Fault | Unknown:
        if isinstance(error, Refused):
            return error.why
        text = error_kinds.describe(error)
        if self._case.setting == Setting.BACKWARD and "does not require grad" in text:
            return Unknown(Reason.NOT_APPLICABLE, "on this input the result is a constant")
        is_about_dtypes = _ABOUT_DTYPES.search(text) and self._way.dtype != torch.float32
        kind = error_kinds.classify_error(error)
        kind = (
            "unsupported-dtype"
            if is_about_dtypes and kind in ("crash", "missing-op") and not error_kinds.named_kernel(text)
            else kind
        )
        if kind == "crash" and device_type != CPU and self._bench.device.is_healthy():
            kind = kind_by_arguments(self._case, seed, self._bench) or kind
        fault = fault_of(error, kind, self._case, self._bench)
        if isinstance(fault, Unknown):
            return fault
        last = traceback.extract_tb(error.__traceback__)[-1]
        if (
            self._bench.source.file_of(last.filename)
            and re.match(r"raise|assert", last.line or "")
            and not self._way.is_side_argument
        ):
            return replace(fault, minor="the library refuses it with a check of its own")
        if re.search(r"derivative for .* is not implemented", text):
            return replace(fault, minor="torch has no derivative for that step")
        return fault

    def _located(self, fault: Fault) -> Fault:
        """Blame the line that first goes wrong."""
        case, bench, frames = self._case, self._bench, fault.frames
        if self._way.is_side_argument:  # The op that takes the argument answers for it.
            return replace(fault, culprit=next(filter(bench.source.can_be_blamed, frames), fault.culprit))
        may_be_torchs = KINDS[fault.kind].may_be_a_kernels and not (fault.on_cpu_too or fault.minor)
        if (
            may_be_torchs
            and bench.device.is_healthy()
            and (kernel := shadowed(case, 0, bench).kernel_showing(fault.kind))
        ):
            fault = replace(fault, aten_op=fault.aten_op or kernel.name, in_kernel=True)
        if frames or fault.minor:
            return fault
        if case.setting == Setting.BACKWARD:
            frames, decomposition = origin_in_backward(case, bench)
            fault = replace(fault, minor=_NO_GRADIENT) if decomposition and fault.assertion else fault
        elif fault.reference:
            frames = first_wrong_line(
                case, fault.reference, bench.device.type, 0, _GROSS[self._way.dtype] / 5, bench
            )
        elif fault.assertion:
            frames = origin_of(case, 0, lambda t: t.is_floating_point() and not t.isfinite().all(), bench)
        return replace(fault, frames=frames, culprit=bench.source.innermost_culprit(frames))

    def _unpromised(self) -> str | None:
        """Return why the side argument is no fault of the op's, unless its documentation accepts it."""
        method = next(iter(re.findall(r"^module\.(\w+)\(", self._case.invocation)), None)
        said = description(resolve(self._case.op), method, str(self._way.inputs).split("`")[1])
        return None if _ACCEPTS.search(said) else NO_SIBLING

    def _why_minor(self, fault: Fault) -> str | None:
        if self._way.is_side_argument:
            return self._unpromised()
        target = resolve(self._case.op)
        names = _NAMES_THE_FAMILY.get(FAMILIES[self._case.setting])
        texts = [inspect.getdoc(target) or "", *map(self._bench.source.docstring_at, fault.frames)]
        sentences = (sentence for text in texts for sentence in re.split(r"(?<=\.)\s", text))
        # A value that differs may be meant to, so for that any word about the setting counts.
        if names and any(
            names.search(said) and (fault.reference or _LIMIT.search(said)) for said in sentences
        ):
            return "its documentation states such a limit"
        return None
