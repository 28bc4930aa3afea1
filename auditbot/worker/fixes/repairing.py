"""Follows a stray tensor back to where it was made or kept, and asks the repairs about that place."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from auditbot.records.cases import Case
from auditbot.records.explanations import Rewrite, Stray
from auditbot.records.measurements import Fault
from auditbot.rewrites import repairs
from auditbot.rewrites.repairs import Mismatch, Repairs
from auditbot.rewrites.scopes import Scope, methods_of
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared
from auditbot.worker.fixes.patching import make_rewrite
from auditbot.worker.tensors import flat_tensors, named_tensors, storage_of

_NEAREST = 3  # library frames above a factory or an error
_MAX_REWRITES = 4


def propose_repairs(case: Case, fault: Fault, bench: Bench) -> tuple[Stray | None, list[Rewrite]]:
    """Return where the stray tensor comes from, and the edits to try, those nearest to that place first."""
    mismatch = Mismatch("dtype" if fault.kind == "unsupported-dtype" else "device")
    with bench.on(bench.device.type):
        failure = _Failure(case, fault.seed, mismatch, bench)
        if fault.kind == "crash":
            stray, ideas = None, [(scope, repairs.reshape_for_view(scope)) for scope in failure.scopes[:1]]
        else:
            leads = list(failure.leads())
            stray = next((found for found, _, _ in leads if found), None)
            ideas = [(scope, idea) for _, scope, idea in leads]
        rewrites = {
            rewrite.diff: rewrite for scope, idea in ideas for rewrite in _written(scope, idea, bench)
        }
    return stray, list(rewrites.values())[:_MAX_REWRITES]


def _written(scope: Scope, idea: Repairs, bench: Bench) -> Iterator[Rewrite]:
    frame = bench.source.frame_of(scope.code, scope.line)
    with suppress(Exception):  # The source is not of the form that the repair expects.
        for summary, edits in idea:
            yield make_rewrite(summary, frame.function, frame.file, edits)


class _Lineage(aten.Watcher):
    """Notes which stray tensors each was computed from, and the library's stack where one began."""

    def __init__(self, mismatch: Mismatch, bench: Bench) -> None:
        super().__init__()
        self._is_stray, self._source = mismatch.is_stray, bench.source
        self._kept: list[Tensor] = []  # so that no address is used twice
        self._parents: dict[int, set[int]] = {}
        self.began: dict[int, list[Scope]] = {}  # innermost first
        self.drawn: set[int] = set()  # those of them that began as random numbers
        self.refused: list[Tensor] = []  # the arguments of the last call, if it raised

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.refused = flat_tensors([args, list(kwargs.values())])
        result = op(*args, **kwargs)
        inputs, self.refused = self.refused, []
        is_from_data = aten.short_name(op) == "lift_fresh"  # All that `torch.tensor` shows.
        parents = set() if is_from_data else {storage_of(each) for each in inputs if self._is_stray(each)}
        for output in filter(self._is_stray, flat_tensors(result)):
            self._kept.append(output)
            self._parents.setdefault(storage_of(output), set()).update(parents)
            if not parents:
                frames = self._source.live_frames()[: -_NEAREST - 1 : -1]
                self.began.setdefault(storage_of(output), list(map(Scope.of, frames)))
                if aten.is_random(op, kwargs):
                    self.drawn.add(storage_of(output))
        return result

    def ancestors(self, tensors: Iterable[Tensor]) -> set[int]:
        found: set[int] = set()
        waiting = set(map(storage_of, tensors))
        while waiting:
            found |= waiting
            waiting = {parent for each in waiting for parent in self._parents.get(each, ())} - found
        return found


class _Failure:
    """One run of a failing case on the device."""

    def __init__(self, case: Case, seed: int, mismatch: Mismatch, bench: Bench) -> None:
        self._mismatch, self._source = mismatch, bench.source
        self._variables: dict[str, Any] = {}
        self.scopes: list[Scope] = []  # that the error passed, innermost first
        self._lineage = _Lineage(mismatch, bench)
        try:
            with self._lineage:
                prepared = Prepared(case, bench.device.type, seed)
                self._variables = prepared.variables
                involved = [tensor for _, tensor in named_tensors(prepared.invoke(), "", depth=2)]
        except CASE_ERRORS as error:
            self.scopes = list(self._passed(error.__traceback__))[::-1]
            involved = self._lineage.refused or self._checked()
        strays = list(filter(mismatch.is_stray, involved))
        # Most kernels take a CPU scalar, so a larger tensor is the likelier cause.
        self._ancestors = self._lineage.ancestors([each for each in strays if each.dim()] or strays)

    def _passed(self, step: TracebackType | None) -> Iterator[Scope]:
        while step:
            if self._source.file_of(step.tb_frame.f_code.co_filename):
                yield Scope.of(step.tb_frame, step.tb_lasti)
            step = step.tb_next

    def _checked(self) -> list[Tensor]:
        """Return the tensors that a check of the library's own may have refused."""
        held = (flat_tensors(list(scope.variables.values())) for scope in self.scopes)
        return next((tensors for tensors in held if any(map(self._mismatch.is_stray, tensors))), [])

    def _is_involved(self, value: Any) -> bool:
        tensors = (tensor for _, tensor in named_tensors(value, "", depth=2))
        return any(self._mismatch.is_stray(t) and storage_of(t) in self._ancestors for t in tensors)

    def leads(self) -> Iterator[tuple[Stray | None, Scope, Repairs]]:
        yield from self._kept()
        yield from self._given()
        yield from self._made()
        if self._mismatch.attribute == "device":
            for scope in self.scopes[:_NEAREST]:
                yield None, scope, repairs.move_what_is_read(scope, self._mismatch)
            for scope in self.scopes[:1]:
                yield None, scope, repairs.move_operand(scope, self._mismatch)

    def _kept(self) -> Iterator[tuple[Stray, Scope, Repairs]]:
        module = self._variables.get("module")
        for holder in module.modules() if isinstance(module, nn.Module) else ():
            names = [name for name, value in vars(holder).items() if self._is_involved(value)]
            for scope, name, statement in self._assignments(holder, names):
                # What a call puts into an empty container comes from where that call made it.
                if scope.code.co_name == "__init__" and not ast.unparse(statement).endswith(("= {}", "= []")):
                    frame = self._source.frame_of(scope.code, statement.lineno)
                    is_tensor = isinstance(vars(holder)[name], Tensor)
                    idea = repairs.register_buffers(scope) if is_tensor else iter(())
                    yield Stray(frame, "kept", f"self.{name}"), scope, idea

    def _assignments(self, holder: nn.Module, names: list[str]) -> Iterator[tuple[Scope, str, ast.stmt]]:
        for scope in methods_of(holder) if names else ():
            if self._source.file_of(scope.code.co_filename):
                with suppress(LookupError):
                    found = repairs.assignments(scope)
                    yield from ((scope, name, statement) for name, _, statement in found if name in names)

    def _given(self) -> Iterator[tuple[Stray, Scope, Repairs]]:
        given = [value for value in self._variables.values() if isinstance(value, Tensor)]
        strays = {id(tensor) for tensor in given if self._is_involved(tensor)}
        for scope in reversed(self.scopes) if self._mismatch.attribute == "device" else ():
            parameters = scope.code.co_varnames[: scope.code.co_argcount + scope.code.co_kwonlyargcount]
            for name in (name for name in parameters if id(scope.variables.get(name)) in strays):
                stray = Stray(self._source.frame_of(scope.code, scope.line), "given", name)
                yield stray, scope, repairs.move_argument(scope, name, self._mismatch)

    def _made(self) -> Iterator[tuple[Stray, Scope, Repairs]]:
        # By place, since a loop makes many tensors. The last that was made is the nearest to the error.
        by_place = {
            tuple((s.code, s.instruction) for s in scopes): (storage, scopes)
            for storage, scopes in self._lineage.began.items()
            if scopes and storage in self._ancestors
        }
        for storage, scopes in list(by_place.values())[: -_NEAREST - 1 : -1]:
            stray = Stray(self._source.frame_of(scopes[0].code, scopes[0].line), "made")
            # If the op raises nothing, its users already get these numbers from their seeds.
            keeps_numbers = storage in self._lineage.drawn and not self.scopes
            repair = repairs.move_what_is_drawn if keeps_numbers else repairs.tell_the_factory
            yield from ((stray, scope, repair(scope, self._mismatch)) for scope in scopes)
