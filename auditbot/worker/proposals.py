"""Proposes patches: it runs a finding's case, and shows the sites that it meets to patterns or repairs.

A kernel that is slow or missing goes to the patterns. A stray tensor, which has the wrong device or
dtype, is followed back to where it was made or kept, and that site goes to the repairs.
"""

import ast
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.protocol.library_source import syntax_tree
from auditbot.protocol.messages import Propose, answer_to
from auditbot.records.cases import Case, Placement, Setting
from auditbot.records.explanations import Edit, Patch, Stray
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement
from auditbot.rewrites import repairs
from auditbot.rewrites.repairs import Idea, Ideas, Mismatch
from auditbot.rewrites.sites import Site, edit_of
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.signatures import description
from auditbot.worker.measure.mending import run_past_a_missing_kernel
from auditbot.worker.tensors import flat_tensors, named_tensors
from auditbot.worker.trace import Lineage, LiveCall, Node, Trace

_MAX_CHOICES = 5  # of an argument such as `engine`
_MAX_REPAIRS = 4
_NEAREST = 3  # library frames above a factory or an error

Lead = tuple[Stray | None, Site, Ideas]


def propose(job: Propose, bench: Bench) -> Measurement:
    """Return the patches to try, the likeliest first, and where a stray tensor comes from."""
    if not job.fault or KINDS[job.fault.kind].has_rewrites:
        return replace(answer_to(job), patches=(*_rewrites(job, bench), *_alternatives(job.case, bench)))
    patches: list[Patch] = []
    with bench.on(bench.device.type):
        leads = list(_leads(job.fault.case or job.case, job.fault, bench))
        for _, site, ideas in leads:
            with suppress(Exception):  # It is not safe, or the source is not of the form that it expects.
                patches += (_patch(idea, site, bench) for idea in ideas)
    distinct = tuple({(patch.file, patch.edits): patch for patch in patches}.values())
    stray = next((stray for stray, _, _ in leads if stray), None)
    return replace(answer_to(job), stray=stray, patches=distinct[:_MAX_REPAIRS])


def _leads(case: Case, fault: Fault, bench: Bench) -> Iterator[Lead]:
    """Yield each place that may be to blame, with the repairs for it."""
    has_float64 = fault.kind == "unsupported-dtype" and case.setting == Setting.PLAIN
    mismatch = Mismatch("dtype" if fault.kind == "unsupported-dtype" and not has_float64 else "device")
    if case.placement == Placement.DEFAULT_DEVICE:  # It may have dragged along a tensor that the CPU needs.
        run = _FailedRun(case, fault.seed, bench, lambda each: isinstance(each, Tensor) and not each.is_cpu)
        made = [sites[0] for sites, _ in run.origins() if not has_float64]
        yield from ((None, site, repairs.keep_on_the_cpu(site)) for site in (*run.sites[:1], *made))
        if has_float64:
            return  # Without a default device its float64 works, and a narrower one would change that call.
    run = _FailedRun(case, fault.seed, bench, mismatch.is_stray)
    if has_float64:
        yield from ((None, site, repairs.float32_on_mps(site)) for site in run.sites[:1])
    elif fault.kind == "crash":
        yield from ((None, site, repairs.reshape_for_view(site)) for site in run.sites[:1])
    else:
        yield from run.leads(mismatch)


def _patch(idea: Idea, site: Site, bench: Bench) -> Patch:
    frame = bench.source.frame_of(site.code, site.line)
    return Patch(
        summary=idea.summary,
        side_effect=idea.side_effect,
        function=frame.function,
        file=frame.file,
        edits=tuple(sorted(idea.edits)),
        must_run=tuple(bench.source.frame(path, "", line) for path, line in sorted(idea.must_run)),
        left=tuple(bench.source.frame_of(site.code, line) for line in sorted(set(idea.left))),
    )


def _rewrites(job: Propose, bench: Bench) -> list[Patch]:
    """Return one patch for each pattern that fits, with all the places in the culprit where it does."""
    source = bench.source
    patterns = [pkgutil.resolve_name(name) for name in bench.config.explain.patterns]
    seen: set[tuple[Any, int, Any]] = set()
    found: dict[str, tuple[Site, set[Edit]]] = {}  # by summary

    def match(call: LiveCall) -> None:
        # Going on past a missing kernel shows the other places that need it.
        error = run_past_a_missing_kernel(call)
        frames = [f for f in source.live_frames() if source.frame_of(f.f_code, 0).function == job.culprit]
        if not frames or (place := (frames[-1].f_code, frames[-1].f_lasti, call.op)) in seen:
            return
        seen.add(place)
        for pattern in patterns:
            site = Site.of(frames[-1], kernel=call.name, args=call.args, kwargs=call.kwargs, error=error)
            with suppress(Exception):  # The source is not of the form that the pattern expects.
                site.function = Site.of(frames[0]).function  # It may run in a closure or a comprehension.
                for summary, replacement in pattern(site):
                    edits = site.edits(replacement)
                    found.setdefault(summary, (site, set()))[1].update(edits)

    with bench.on(bench.device.type):
        prepared = Prepared(job.case, bench.device.type, 0)
        with suppress(*CASE_ERRORS), Trace(match):
            prepared.invoke()
    return [
        _patch(Idea(summary, [*edits], left=site.lines_left(edits)), site, bench)
        for summary, (site, edits) in found.items()
    ]


def _alternatives(case: Case, bench: Bench) -> Iterator[Patch]:
    """Yield the op's own documented choices, such as another `engine`, as new defaults."""
    target = resolve(case.op)
    function = inspect.unwrap(target.__init__ if inspect.isclass(target) else target)
    if not inspect.isfunction(function) or not bench.source.file_of(function.__code__.co_filename):
        return
    site = Site(function.__code__, {}, {})
    for name, default in site.scope.defaults.items():
        if name in bench.config.explain.alternative_arguments and isinstance(default, ast.Constant):
            annotation = ast.unparse(node) if (node := site.scope.parameters[name]) else ""
            choices = _choices(name, f"{description(target, None, name)} {annotation}", site)
            for choice in (choice for choice in choices if choice != default.value):
                summary = f'Use `{name}="{choice}"`, as an argument or as the default'
                patch = _patch(Idea(summary, [edit_of(default, f'"{choice}"')]), site, bench)
                yield replace(patch, default=(name, choice))


def _choices(name: str, documentation: str, site: Site) -> list[str]:
    """Return the documented words that are quoted, or that the file compares the argument with."""
    nodes = ast.walk(syntax_tree(site.code.co_filename))
    comparisons = (node for node in nodes if isinstance(node, ast.Compare))
    tests = " ".join(ast.unparse(node) for node in comparisons if name in ast.unparse(node.left))
    quoted = re.findall(r"""[`'"](\w{1,30})[`'"]""", f"{documentation} {tests}")
    return [word for word in dict.fromkeys(quoted) if word in documentation][:_MAX_CHOICES]


class _FailedRun:
    """One run of a failing case on the device."""

    def __init__(self, case: Case, seed: int, bench: Bench, is_stray: Callable[[Any], bool]) -> None:
        self._source, self._is_stray = bench.source, is_stray
        self._variables: dict[str, Any] = {}
        self.sites: list[Site] = []  # that the error passed, innermost first
        self._lineage: Lineage[None] = Lineage(is_stray)
        # For each stray tensor that came from no other: the library's stack, and whether it is random.
        self._began: dict[Node[None], tuple[list[Site], bool]] = {}
        self._refused: list[Tensor] = []  # the inputs of the last aten call, if it raised
        try:
            with Trace(self._follow), bench.source.lines_run() as self._lines_run:
                prepared = Prepared(case, bench.device.type, seed)
                self._variables = prepared.variables
                involved = [tensor for _, tensor in named_tensors(prepared.invoke(), "", depth=2)]
        except CASE_ERRORS as error:
            self.sites = list(self._passed(error.__traceback__))[::-1]
            involved = self._refused or self._checked()
        strays = list(filter(is_stray, involved))
        # Most kernels take a CPU scalar, so a larger tensor is the likelier cause.
        self._ancestors = self._lineage.ancestors([each for each in strays if each.dim()] or strays)

    def _follow(self, call: LiveCall) -> None:
        self._refused = call.inputs
        self._lineage.follow(call, lambda _: None)
        self._refused = []
        for node in self._lineage.nodes(call.outputs):
            if not node.parents and node not in self._began:
                frames = self._source.live_frames()[::-1][:_NEAREST]
                self._began[node] = list(map(Site.of, frames)), aten.is_random(call.op, call.kwargs)

    def _passed(self, step: TracebackType | None) -> Iterator[Site]:
        while step:
            if self._source.file_of(step.tb_frame.f_code.co_filename):
                yield Site.of(step.tb_frame, step.tb_lasti)
            step = step.tb_next

    def _checked(self) -> list[Tensor]:
        """Return the tensors that a check of the library's own may have refused."""
        held = (flat_tensors(list(site.variables.values())) for site in self.sites)
        return next((tensors for tensors in held if any(map(self._is_stray, tensors))), [])

    def _is_involved(self, value: Any) -> bool:
        tensors = (tensor for _, tensor in named_tensors(value, "", depth=2))
        return not self._ancestors.isdisjoint(self._lineage.nodes(tensors))

    def _took_part(self, site: Site, node: ast.expr) -> bool:
        line = (self._source.file_of(site.code.co_filename), node.lineno)
        return line in self._lines_run and self._is_involved(site.value_of(node))

    def leads(self, mismatch: Mismatch) -> Iterator[Lead]:
        yield from self._kept()
        if mismatch.attribute == "device":
            yield from self._given(mismatch)
        yield from self._made(mismatch)
        if mismatch.attribute == "device":
            for site in self.sites[:_NEAREST]:
                took_part = functools.partial(self._took_part, site)
                yield None, site, repairs.move_what_is_read(site, mismatch, took_part)
            for site in self.sites[:1]:
                yield None, site, repairs.move_operand(site, mismatch)

    def _kept(self) -> Iterator[Lead]:
        module = self._variables.get("module")
        for holder in module.modules() if isinstance(module, nn.Module) else ():
            names = [name for name, value in vars(holder).items() if self._is_involved(value)]
            for site, name, statement in self._assignments(holder, names):
                # What a call puts into an empty container comes from where that call made it.
                if site.code.co_name == "__init__" and not ast.unparse(statement).endswith(("= {}", "= []")):
                    frame = self._source.frame_of(site.code, statement.lineno)
                    is_tensor = isinstance(vars(holder)[name], Tensor)
                    idea = repairs.register_buffer(site, name) if is_tensor else iter(())
                    yield Stray(frame, "kept", f"self.{name}"), site, idea

    def _assignments(self, holder: nn.Module, names: list[str]) -> Iterator[tuple[Site, str, ast.stmt]]:
        """Yield where the library's methods set these attributes, each class's constructor first."""
        for cls in type(holder).__mro__ if names else ():
            members = sorted(vars(cls).items(), key=lambda item: item[0] != "__init__")
            for method in (inspect.unwrap(member) for _, member in members if inspect.isfunction(member)):
                if inspect.isfunction(method) and self._source.file_of(method.__code__.co_filename):
                    site = Site(method.__code__, method.__globals__, {"self": holder})
                    with suppress(LookupError):
                        found = repairs.assignments(site)
                        yield from ((site, name, node) for name, _, node in found if name in names)

    def _given(self, mismatch: Mismatch) -> Iterator[Lead]:
        given = [value for value in self._variables.values() if isinstance(value, Tensor)]
        strays = {id(tensor) for tensor in given if self._is_involved(tensor)}
        for site in reversed(self.sites):
            parameters = site.code.co_varnames[: site.code.co_argcount + site.code.co_kwonlyargcount]
            for name in (name for name in parameters if id(site.variables.get(name)) in strays):
                stray = Stray(self._source.frame_of(site.code, site.line), "given", name)
                yield stray, site, repairs.move_argument(site, name, mismatch)

    def origins(self) -> list[tuple[list[Site], bool]]:
        """Return where the tensors that took part were made, and whether they are random."""
        # By place, since a loop makes many tensors. The last that was made is the nearest to the error.
        by_place = {
            tuple((s.code, s.instruction) for s in sites): (sites, is_random)
            for node, (sites, is_random) in self._began.items()
            if sites and node in self._ancestors
        }
        return list(by_place.values())[::-1][:_NEAREST]

    def _made(self, mismatch: Mismatch) -> Iterator[Lead]:
        at_the_error = {site.code: site.variables for site in self.sites}
        for sites, is_random in self.origins():
            stray = Stray(self._source.frame_of(sites[0].code, sites[0].line), "made")
            # If the op raises nothing, its users already get these numbers from their seeds.
            keeps_numbers = is_random and not self.sites
            repair = repairs.move_what_is_drawn if keeps_numbers else repairs.tell_the_factory
            for site in sites:
                site.at_the_error = at_the_error.get(site.code, {})
                yield stray, site, repair(site, mismatch)
