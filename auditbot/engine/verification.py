"""Does an edit change a result, and does a patch mend its finding? Both are asked of two sides."""

import ast
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom
from auditbot.protocol.cases import job_for, make_case, other_small_case
from auditbot.protocol.messages import Compare, Job, RunTest, Time
from auditbot.records.cases import Case, Setting, Shape, family_of
from auditbot.records.causes import Cause, short_name, verdict_on
from auditbot.records.explanations import Compared, Gain, Patch, VerifiedPatch
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import FAIL, PASS, TRANSIENT, Reason, undecided

RunJob = Callable[[Job], Measurement]  # on one side

# With these the code itself raised, died or hung.
_BROKEN = (Reason.FAILS_ON_CPU, Reason.HIDDEN, Reason.DIED, Reason.TIMED_OUT)
_NEVER_CHECKED = ("torch.compile", "TorchScript and ONNX export", "other values of the op's arguments")
_STATE_DICT = "[*module.state_dict()], [name for name, _ in module.named_parameters()]"
_CHANGES = {
    # Rewrites that agree on random values often part ways on ties and at zero.
    "tied values": "(({0}) * 4).round() / 4",
    "one dim fewer": "({0})[0]",
    "one dim more": "torch.stack([{0}, ({0}).flip(-1)])",
}
_TIMING_ROUNDS = 2  # The sides take turns, so that one busy moment cannot look like a gain.


def compare(old: RunJob, new: RunJob, job: Compare, device_types: Sequence[str]) -> list[Compared]:
    """Compare a case's values and gradients on the CPU, which comes first, and then on the device.

    The list has no entry where the old code itself fails, or where neither side gives anything.
    """
    found: list[Compared] = []
    with TemporaryDirectory(prefix="auditbot-") as folder:
        for device_type in device_types:
            job = replace(job, device_type=device_type, folder=folder)
            ran = old(job)
            if ran.code in _BROKEN or (device_type != "cpu" and ran.code not in (None, *TRANSIENT)):
                break
            ran = ran if ran.code else new(replace(job, is_edited=True))
            if ran.code:
                verdict = FAIL if ran.code in _BROKEN else undecided(ran.code, ran.detail)
                return [*found, Compared("values", device_type, verdict, error=ran.detail)]
            found += ran.compared
    return found


class Rejected(Exception):
    """A patch failed a check, or the check could not be made. Its text says which."""

    def __init__(self, text: str, code: Reason | None = None) -> None:
        super().__init__(text[:400])
        self.code = code if code in TRANSIENT else Reason.OTHER  # so that --resume tries it again


@dataclass(frozen=True)
class Verifier:
    """Checks the patches of one finding."""

    symptoms: Sequence[Symptom]  # one for each op. The issue shows the first.
    measured: Mapping[str, Sequence[Measurement]]  # the sweep's, by op
    known: Collection[Cause]  # of all its faults
    config: Config
    environment: Environment

    def verify(self, patch: Patch, old: RunJob, new: RunJob) -> VerifiedPatch:
        """Raise Rejected unless the patch mends the finding, and changes nothing else."""
        shown = self.symptoms[0]
        if patch.left and shown.kind == "missing-op":
            raise Rejected(f"it misses another call of that kernel, at {patch.file}:{patch.left[0].line}")
        gains = () if shown.evidence.fault else self._gains(old, new)
        if shown.evidence.test:
            ran = new(RunTest(shown.case, shown.evidence.test))
            if failure := ran.test.failure if ran.test else ran.reason:
                raise Rejected(f"the test still fails, with {failure}", ran.code)
        stopped = [text for symptom in self.symptoms for text in self._run_again(symptom, new)]
        same = self._with_same_results(patch, old, new)
        unchecked = dict.fromkeys([*stopped, *same.unchecked, *_NEVER_CHECKED])
        left = patch.left if shown.kind == "crash" else ()
        return replace(same, gains=gains, unchecked=tuple(unchecked), left=left)

    def _with_same_results(self, patch: Patch, old: RunJob, new: RunJob) -> VerifiedPatch:
        unchecked: list[str] = []
        checked: dict[str, str] = {}  # each scenario's name, with any reservation
        largest: dict[str, list[float]] = {"values": [], "gradients": []}  # differences in float32
        for name, job, device_types in self._scenarios():
            found = compare(old, new, job, device_types)
            reservation = _reservation(name, found, patch)
            missed = [each for each in device_types if each not in {other.device_type for other in found}]
            if missed and not checked:  # The first scenario is the call as it is.
                raise Rejected(f"it cannot be compared: the unchanged op gives no result on {missed[0]}")
            if found:
                checked[name] = checked.get(name) or reservation
                unchecked += (f"{name} on {each.upper()}" for each in missed)
            elif job.case.invocation != _STATE_DICT:  # A function has none.
                unchecked.append(f"{name}, which the op does not take")
            for each in (each for each in found if job.dtype == "float32" and each.verdict == PASS):
                largest[each.what].append(each.largest or 0)
        if not largest["gradients"]:
            unchecked.append("gradients")
        if self.environment.predicted:
            unchecked.append(f"a real {self.environment.device_type.upper()} device")
        return VerifiedPatch(
            rewrite=patch,
            shape=self.symptoms[0].case.shape,
            gains=(),
            value_difference=max(largest["values"]),
            gradient_difference=max(largest["gradients"], default=None),
            checked=tuple(name + reservation for name, reservation in checked.items()),
            unchecked=tuple(unchecked),
            on_a_copy=True,
        )

    def _gains(self, old: RunJob, new: RunJob) -> tuple[Gain, ...]:
        device, cpu = Gain(self.environment.device_type, (), ()), Gain("cpu", (), ())
        for _ in range(_TIMING_ROUNDS):
            runs = [side(Time(self.symptoms[0].case)) for side in (old, new)]
            if failed := next((ran for ran in runs if not ran.timing), None):
                raise Rejected(f"it cannot be timed: {failed.reason}", failed.code)
            before, after = (ran.timing for ran in runs if ran.timing)
            device = replace(device, before=device.before + before.device, after=device.after + after.device)
            cpu = replace(cpu, before=cpu.before + before.cpu, after=cpu.after + after.cpu)
        gains = (device, cpu) if device.after else (cpu,)
        if max(gain.sure_factor for gain in gains) < self.config.explain.min_gain:
            raise Rejected("it is no faster")
        return gains

    def _run_again(self, symptom: Symptom, new: RunJob) -> Iterator[str]:
        """Run an op's probes with the patch. Yield a line for each that another finding still stops."""
        own = Cause.of_fault(symptom.evidence.fault) if symptom.evidence.fault else None
        op, others = symptom.case.op, {cause for cause in self.known if cause != own}
        for case, had in self._probes(symptom, own):
            ran = new(job_for(case, calls_of(self.measured[op])[case.call]))
            if ran.outcome == "unknown" and not ran.ran_to_its_end:
                raise Rejected(f"{op} cannot be judged with it: {ran.reason}", ran.code)
            # A case that now gets past this fault may meet another finding's.
            expected = (had.keys() - {own}) | (others if own in had else set())
            has = _causes_of(ran, symptom)
            if fault := next((fault for cause, fault in has.items() if cause not in expected), None):
                raise Rejected(f"{op} then shows {fault.kind}: {fault.error}")
            verdict = PASS
            if own and own in had:
                verdict = verdict_on(own, [ran], inputs=had[own].input_name, beside=others)
            if verdict.outcome == "fail" or (verdict.unknown and case == self.symptoms[0].case):
                raise Rejected(f"{op} does not pass with it: {verdict.unknown or 'the fault remains'}")
            if verdict.unknown or has.keys() - had.keys():
                yield f"`{short_name(op)}` past another finding"

    def _probes(self, symptom: Symptom, own: Cause | None) -> Iterator[tuple[Case, dict[Cause, Fault]]]:
        """Yield the op's cases to run again, each with the causes that it showed in the sweep.

        They are those that showed the fault, and the other plain ones of that call. The op that
        the issue shows also runs its other calls, and that call's settings.
        """
        for m in self.measured[symptom.case.op]:
            if not m.case or m.step != "probe" or m.confirms or not (m.faults or m.ran_to_its_end):
                continue
            had = _causes_of(m, symptom)
            is_plain, is_same_call = m.case.setting == Setting.PLAIN, m.case.call == symptom.case.call
            is_near = (is_plain or is_same_call) if symptom is self.symptoms[0] else is_plain and is_same_call
            is_wanted = own in had or (is_near and m.case.shape == Shape.BASE)
            if is_wanted and not any(fault.fatal for fault in m.faults):
                yield m.case, had

    def _scenarios(self) -> Iterator[tuple[str, Compare, Sequence[str]]]:
        """Yield each way in which results are compared: its name, its job and its device types."""
        shown, seeds = self.symptoms[0].case, self.config.sweep.seeds
        calls = [(s.case, calls_of(self.measured[s.case.op])[s.case.call]) for s in self.symptoms]
        cases = [make_case(case.op, call, case.placement, index=case.call) for case, call in calls]
        # Before a repair, the op did not work on the device.
        is_rewrite, cpu = KINDS[self.symptoms[0].kind].has_rewrites, ["cpu"]
        both = [*cpu, self.environment.device_type] if is_rewrite else cpu
        job = Compare(cases[0], allows="nothing" if is_rewrite else "casts")
        yield from ((f"{seeds} seeds", replace(job, seed=seed), both) for seed in range(seeds))
        if (call := calls[0][1]).sizes:
            other = other_small_case(shown.op, call, shown.placement, shown.call)
            yield "another shape", replace(job, case=other), both
        yield from ((name, replace(job, change=change), both) for name, change in _CHANGES.items())
        for dtype in ("float64", "float16", "bfloat16"):
            yield dtype, replace(job, dtype=dtype), both
        yield "tensors as Parameters", replace(job, case=_with_parameters(job.case)), cpu
        yield from ((f"`{short_name(case.op)}`", replace(job, case=case), cpu) for case in cases[1:])
        for case in dict.fromkeys([*cases, *map(_with_parameters, cases)]):
            yield "the state dict", replace(job, case=replace(case, invocation=_STATE_DICT)), cpu


def _causes_of(measurement: Measurement, symptom: Symptom) -> dict[Cause, Fault]:
    """Return a probe's faults by cause. Only those that belong to other findings get their family.

    The same function can fail in another family of settings, for another reason. A fault of the plain
    call may show in any setting, but a minor one there is not that fault.
    """
    setting = measurement.case.setting if measurement.case else Setting.PLAIN
    ours, theirs = (family_of(each, is_minor=False) for each in (symptom.case.setting, setting))
    return {
        Cause.of_fault(fault, theirs if theirs != ours and (ours or fault.minor) else ""): fault
        for fault in measurement.faults
    }


def _reservation(scenario: str, found: Sequence[Compared], patch: Patch) -> str:
    """Raise Rejected unless all that was compared agrees. Return what a reader should know even so."""
    reservation = " (where a result now has that dtype)" if any(each.is_cast for each in found) else ""
    for each in (each for each in found if each.verdict != PASS):
        where, wrong = f"with {scenario} on {each.device_type}", each.verdict.wrong
        # A library's own alternative may give the gradient to another of several equal values.
        if patch.default and wrong and (scenario, each.what) == ("tied values", "gradients"):
            reservation = " (where the gradients differ: only the values agree)"
        elif why := each.verdict.unknown:
            raise Rejected(f"{where} the {each.what} cannot be compared: {why}", why.code)
        elif wrong:
            raise Rejected(f"{where} the {each.what} differ, in {wrong.output}")
        else:
            raise Rejected(f"{where} it fails: {each.error}")
    return reservation


def _with_parameters(case: Case) -> Case:
    """Return the case with a Parameter for each float tensor that it makes."""

    class AsParameters(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if not ast.unparse(node.func).startswith("torch.") or ast.unparse(node).startswith("torch.nn."):
                return self.generic_visit(node)
            is_float = "torch.is_tensor(t) and t.is_floating_point()"
            wrap = f"(lambda t: torch.nn.Parameter(t) if {is_float} else t)({ast.unparse(node)})"
            return ast.parse(wrap, mode="eval").body

    return replace(case, setup=ast.unparse(AsParameters().visit(ast.parse(case.setup))))
