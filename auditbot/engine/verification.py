"""Does an edit change a result, and does a patch mend its finding? Both are asked of two sides."""

import ast
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom
from auditbot.protocol.cases import at_sizes, job_for, make_case, other_small_case
from auditbot.protocol.messages import Compare, Job, Probe, Propose, RunTest, Script, Time
from auditbot.records.cases import Case, Placement, Setting, Shape, family_of
from auditbot.records.causes import Cause, short_name, verdict_on
from auditbot.records.explanations import Compared, Gain, Patch, VerifiedPatch
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import ABOUT_VALUES, FAIL, PASS, TRANSIENT, Reason, undecided

RunJob = Callable[[Job], Measurement]  # on one side

# With these the code itself raised, died or hung.
_BROKEN = (Reason.FAILS_ON_CPU, Reason.HIDDEN, Reason.DIED, Reason.TIMED_OUT)
_NEVER_CHECKED = ("torch.compile", "TorchScript and ONNX export", "arguments that no known call has")
_STATE_DICT = "[*module.state_dict()], [name for name, _ in module.named_parameters()]"
_CHANGES = {
    # Rewrites that agree on random values often part ways on ties and at zero.
    "tied values": "(({0}) * 4).round() / 4",
    "one dim fewer": "({0})[0]",
    "one dim more": "torch.stack([{0}, ({0}).flip(-1)])",
    "integers": "(({0}) * 255).to(torch.uint8)",
}
_FAR_FROM_ZERO = "(lambda t: t + 1000 if torch.is_tensor(t) and t.is_floating_point() else t)({0})"
_HANG_RATIO = 3  # A timeout is a hang once the edited code had this many times the old code's time.
_TIMING_ROUNDS = 2  # The sides take turns, so that one busy moment cannot look like a gain.


def compare(old: RunJob, new: RunJob, job: Compare, device_types: Sequence[str]) -> list[Compared]:
    """Compare a case's values and gradients on the CPU, which comes first, and then on the device.

    The list has no entry where the old code itself fails, or where both sides give nothing, or only
    empty tensors.
    """
    found = list(_compared(old, new, job, device_types))
    if not any(each.verdict.wrong for each in found):
        return found
    lines = frozenset(line for each in found for line in each.lines)  # A cache may skip some the second time.
    again = _compared(old, new, replace(job, runs_twice=True), device_types)
    return [replace(each, lines=each.lines | lines) for each in again]


def _compared(old: RunJob, new: RunJob, job: Compare, device_types: Sequence[str]) -> Iterator[Compared]:
    with TemporaryDirectory(prefix="auditbot-") as folder:
        for device_type in device_types:
            job = replace(job, device_type=device_type, folder=folder)
            before = old(job)
            if before.code in _BROKEN or (device_type != "cpu" and before.code not in (None, *TRANSIENT)):
                return
            after = before if before.code else new(replace(job, is_edited=True))
            for each in [_without_a_result(before, after, device_type)] if after.code else after.compared:
                yield replace(each, lines=after.lines, lines_before=before.lines)
            if after.code:
                return


def _without_a_result(before: Measurement, after: Measurement, device_type: str) -> Compared:
    assert after.code
    if after.code == Reason.OVER_BUDGET and after.seconds > _HANG_RATIO * before.seconds:
        return Compared("values", device_type, FAIL, error=f"The call hangs: {after.detail}")
    if after.code not in _BROKEN:
        return Compared("values", device_type, undecided(after.code, after.detail))
    frames = after.faults[0].frames if after.faults else ()
    return Compared("values", device_type, FAIL, error=after.detail, frames=frames)


class Rejected(Exception):
    """A patch failed a check, or the check could not be made. Its text says which."""

    def __init__(self, text: str, code: Reason | None = None, next_step: Propose | None = None) -> None:
        """`next_step` is for a call that had the fault, and still has one of that sort."""
        super().__init__(text[:400])
        self.next_step = next_step
        self.code = code if code in TRANSIENT else Reason.OTHER  # so that --resume tries it again


@dataclass(frozen=True)
class Verifier:
    """Checks the patches of one finding."""

    symptoms: Sequence[Symptom]  # one for each op. The issue shows the first.
    measured: Mapping[str, Sequence[Measurement]]  # the sweep's, by op
    known: Collection[Cause]  # of all its faults
    config: Config
    environment: Environment
    is_partial: bool = False  # the library has ops that the sweep did not take

    def verify(self, patch: Patch, old: RunJob, new: RunJob) -> VerifiedPatch:
        """Raise Rejected unless the patch mends the finding, and changes nothing else."""
        shown, ops = self.symptoms[0], self._ops_reaching(patch)
        gains = () if shown.evidence.fault else self._gains(old, new)
        # The quick checks come first: most patches fail one of them.
        stopped = self._run_again(ops, old, new, with_the_fault=True)
        if shown.evidence.test:
            ran = new(RunTest(shown.case, shown.evidence.test))
            if failure := ran.test.failure if ran.test else ran.reason:
                raise Rejected(f"the test still fails, with {failure}", ran.code)
        if shown.is_about_float64:
            stopped += self._check_float32(new)
        for job in (Script(shown.case, each) for each in (patch.function, *patch.other_functions)):
            # A library that scripts the function when it is imported could no longer be imported.
            if (scripted := new(job)).code and not old(job).code:
                raise Rejected(f"TorchScript no longer compiles it: {scripted.reason}", scripted.code)
        same = self._with_same_results(patch, ops, old, new)
        stopped += self._run_again(ops, old, new, with_the_fault=False)
        not_selected = ["ops that this run left out"] if self.is_partial else []
        unchecked = dict.fromkeys([*stopped, *same.unchecked, *not_selected, *_NEVER_CHECKED])
        return replace(same, gains=gains, unchecked=tuple(unchecked), left=patch.left)

    def _ops_reaching(self, patch: Patch) -> list[str]:
        functions = {patch.function, *patch.other_functions}
        others = (op for op, all_ in self.measured.items() if any(functions & m.reaches.keys() for m in all_))
        ops = list(dict.fromkeys([*(symptom.case.op for symptom in self.symptoms), *others]))
        if len(ops) > self.config.explain.patch_ops:
            raise Rejected(f"{len(ops)} ops reach the edited code, more than explain.patch_ops")
        return ops

    def _with_same_results(self, patch: Patch, ops: Sequence[str], old: RunJob, new: RunJob) -> VerifiedPatch:
        unchecked: list[str] = []
        checked: dict[str, str] = {}  # each scenario's name, with any reservation
        compared: list[Compared] = []  # in float32
        for name, job, device_types in self._scenarios(ops):
            found = compare(old, new, job, device_types)
            reservation = _reservation(name, found, patch)
            missed = [each for each in device_types if each not in {other.device_type for other in found}]
            if missed and not checked:  # The first scenario is the call as it is.
                raise Rejected(f"it cannot be compared: the unchanged op gives no result on {missed[0]}")
            if found:
                checked[name] = checked.get(name) or reservation
                unchecked += (f"{name} on {each.upper()}" for each in missed)
            elif job.case.invocation != _STATE_DICT and name not in checked:  # A function has no state dict.
                unchecked.append(f"{name}, which the op does not take")
            compared += (each for each in found if job.dtype == "float32")
        ran = {line for each in compared for line in each.lines_before}
        if frame := next((each for each in patch.must_run if (each.file, each.line) not in ran), None):
            raise Rejected(f"it may do harm at {frame.file}:{frame.line}, which no call runs")
        largest = {
            what: max((c.largest or 0 for c in compared if (c.what, c.verdict) == (what, PASS)), default=None)
            for what in ("values", "gradients")
        }
        if largest["gradients"] is None:
            unchecked.append("gradients")
        if self.environment.predicted:
            unchecked.append(f"a real {self.environment.device_type.upper()} device")
        return VerifiedPatch(
            rewrite=replace(patch, must_run=()),
            shape=self.symptoms[0].case.shape,
            gains=(),
            value_difference=largest["values"] or 0,
            gradient_difference=largest["gradients"],
            checked=tuple(name + reservation for name, reservation in checked.items()),
            unchecked=tuple(unchecked),
            on_a_copy=True,
        )

    def _check_float32(self, new: RunJob) -> Iterator[str]:
        """float64 is often there for long sums, or for values far from zero. Yield what was not tried."""
        shown = self.symptoms[0].case
        call = calls_of(self.measured[shown.op])[shown.call]
        large = {symbol: 256 for symbol in call.sizes if symbol != "B"}
        trials = [("its own inputs", call, {}), ("large inputs", call if large else None, large)]
        for name, text in call.inputs.items():
            far = replace(call, inputs=call.inputs | {name: _FAR_FROM_ZERO.format(text)})
            trials.append((f"`{name}` far from zero", far, {}))
        for name, each, sizes in trials:
            ran = each and new(Probe(at_sizes(shown.op, each, shown.placement, shown.call, sizes), seeds=1))
            is_off = ran and any(fault.difference for fault in ran.faults)
            if ran and (is_off or ran.code in (Reason.ROUNDING, Reason.NOT_JUDGED)):
                why = ran.reason or ran.faults[0].error
                raise Rejected(f"with {name} the result is not within float32's tolerance: {why}")
            if not ran or ran.outcome != "pass":
                yield f"float32's precision with {name}"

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

    def _run_again(self, ops: Sequence[str], old: RunJob, new: RunJob, *, with_the_fault: bool) -> list[str]:
        """Run the cases that showed the fault with the patch, or else all others of these ops.

        Return a line for each op that another finding still stops.
        """
        shown, stopped = self.symptoms[0], []
        causes = {s.case.op: Cause.of_fault(s.evidence.fault) for s in self.symptoms if s.evidence.fault}
        for before in (m for op in ops for m in self.measured[op] if _is_worth_repeating(m)):
            assert before.case
            case, own, had = before.case, causes.get(before.op), _causes_of(before, shown)
            if (own in had) != with_the_fault or not (with_the_fault or case.shape == Shape.BASE):
                continue
            job = job_for(case, calls_of(self.measured[case.op])[case.call])
            if before.same_as:  # The sweep skipped it, so it may be a case that does not apply at all.
                before = old(job)
                if before.code not in TRANSIENT and not _is_worth_repeating(before):
                    continue
            ran = new(job)
            if ran.outcome == "unknown" and (not ran.ran_to_its_end or before.outcome == "pass"):
                raise Rejected(f"{case.op} cannot be judged with it: {ran.reason}", ran.code)
            has, others = _causes_of(ran, shown), {cause for cause in self.known if cause != own}
            # A case that now gets past this fault may meet another finding's.
            expected = (had.keys() - {own}) | (others if with_the_fault else set())
            expected |= {cause for cause, fault in has.items() if _raised_before(fault, before)}
            if fault := next((fault for cause, fault in has.items() if cause not in expected), None):
                is_alike = fault.kind == shown.kind or case.placement == Placement.DEFAULT_DEVICE
                step = Propose(case, fault.culprit.function if fault.culprit else "", fault)
                next_step = step if with_the_fault and is_alike else None
                raise Rejected(f"{case.op} then shows {fault.kind}: {fault.error}", next_step=next_step)
            verdict = PASS
            if own and own in had:
                verdict = verdict_on(own, [ran], inputs=had[own].input_name, beside=others)
            if verdict.outcome == "fail" or (verdict.unknown and case == shown.case):
                raise Rejected(f"{case.op} does not pass with it: {verdict.unknown or 'the fault remains'}")
            if verdict.unknown or has.keys() - had.keys():
                stopped.append(f"`{short_name(case.op)}` past another finding")
        return stopped

    def _scenarios(self, ops: Sequence[str]) -> Iterator[tuple[str, Compare, Sequence[str]]]:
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
        for op in ops:
            for each in calls_of(self.measured[op]):
                case = make_case(op, each, next(iter(each.builds)))
                yield "each known call of each op that reaches the edit", replace(job, case=case), cpu
        for case in dict.fromkeys([*cases, *map(_with_parameters, cases)]):
            yield "the state dict", replace(job, case=replace(case, invocation=_STATE_DICT)), cpu


def _is_worth_repeating(m: Measurement) -> bool:
    is_a_first_probe = m.case is not None and m.step == "probe" and not m.confirms
    is_of_use = bool(m.faults or m.same_as) or m.ran_to_its_end  # An edit may make a skipped case matter.
    return is_a_first_probe and is_of_use and not any(f.fatal for f in m.faults)


def _raised_before(fault: Fault, before: Measurement) -> bool:
    """Tell whether a minor error only takes the place of another, on an input that never worked.

    That is known only of the device. On the CPU the same input may have worked.
    """
    is_an_error = not (fault.difference or fault.assertion or fault.on_cpu_too)
    had_run = before.by_input.get(fault.input_name) in (None, *ABOUT_VALUES)
    return bool(fault.minor) and is_an_error and not had_run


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
        if not fault.behind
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
