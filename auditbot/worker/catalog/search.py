"""Finds the calls of one op that pass on the CPU."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from auditbot.protocol import aten_facts
from auditbot.protocol.cases import at_sizes, make_case
from auditbot.protocol.error_kinds import classify, first_line
from auditbot.records.base import GB, MB, digest
from auditbot.records.cases import NO_FORM, Call, CallForm, Op, Placement
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import Reason, Unknown
from auditbot.worker.aten import short_name
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared, Refused
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.drafts import (
    BASE_SIZES,
    Arguments,
    CallDraft,
    called_parameters,
    entry_point,
    parameters_of,
    substituted,
)
from auditbot.worker.catalog.examples import example_drafts
from auditbot.worker.catalog.guesses import Guesser, mends, required
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.reached import Reached
from auditbot.worker.catalog.roles import photo
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.signatures import accepts, annotated_types, public_methods
from auditbot.worker.catalog.sizes import frozen, least_sizes, scalable
from auditbot.worker.catalog.weights import Weights
from auditbot.worker.measure.origins import insists_on_cuda
from auditbot.worker.settings.lines import Lines, Moved
from auditbot.worker.tensors import named_tensors
from auditbot.worker.trace import Reach, WorkLimit

_MAX_EXAMPLES, _MAX_RECORDED = 3, 5
_MAX_MENDS = 16  # guesses that follow what an error asked for
_MAX_FIRST_METHODS, _MAX_METHODS = 6, 24
_MAX_OPTIONS = 16
_GUESSES_A_METHOD = 6
# A call is heavy past either of these. It then gets no options, other methods or special inputs.
_HEAVY_BYTES, _HEAVY_CALLS = 64 * MB, 4000
_COSTLY_SHARE = 1 / 12  # of those. Such a call gets special inputs only in float16.
_ROOM_FOR_RECIPES = 16  # times catalog.work_gb, so that a recipe can run a whole model
_ROOM_FOR_SETTINGS = 4  # times catalog.work_gb. A model past it gets the plain call alone.
_MIXED_BATCH = 4  # enough that at p=0.5 some samples are transformed and some are not
_LOOP_READS = 3  # from the device, at one line
_MISFIT = "write op(...) for a function, op(...)(...) for a class, and only methods that the class has"
_ADDS_NOTHING = "it repeats another, or has no tensor"


def find_calls(
    op: Op, recorded: Sequence[str], knowledge: Knowledge, scripts: Scripts, bench: Bench
) -> Measurement:
    search = _CallSearch(op, resolve(op.name), knowledge, scripts, bench)
    calls = search.run([msgspec.json.decode(text, type=CallDraft) for text in recorded])
    found = Measurement(
        op=op.name,
        step="catalog",
        outcome="pass",
        calls=calls,
        unused_recipes=search.unused_recipes,
        reaches=search.reached.functions(op.name),
        may_lack_calls=search.met_a_fault_of_the_machine,
    )
    return found if calls else found.as_unknown(search.obstacle)


class _CallSearch:
    def __init__(self, op: Op, target: Any, knowledge: Knowledge, scripts: Scripts, bench: Bench) -> None:
        self._op, self._target = op, target
        self._knowledge, self._scripts, self._bench = knowledge, scripts, bench
        self._guesser = Guesser(target, knowledge, scripts)
        self._limits = bench.config.catalog
        chance_names = bench.config.audited.probability_arguments
        defaults = {p.name: p.default for p in parameters_of(target)} if inspect.isclass(target) else {}
        self._chances = [name for name in chance_names if _is_chance(defaults.get(name))]
        self._found: list[tuple[CallDraft, Call]] = []
        self._reaches: list[Reach] = []  # of each call that was found
        self._tried: set[str] = set()
        self._returned_nothing = False  # in the last call that was run
        self._errors: list[str] = []
        self._refusal: Unknown | None = None
        self.unused_recipes: dict[str, str] = {}
        self.reached = Reached(bench)

    @property
    def met_a_fault_of_the_machine(self) -> bool:
        return any(classify(error) in (Reason.MACHINE, Reason.OUT_OF_MEMORY) for error in self._errors)

    @property
    def obstacle(self) -> Unknown:
        if self._refusal:
            return self._refusal
        if self._errors:
            is_machines = classify(self._errors[0]) == Reason.MACHINE
            detail = f"no call passed on the CPU; the first gave {self._errors[0]}"
            return Unknown(Reason.MACHINE if is_machines else Reason.OTHER, detail)
        if lacking := self._guesser.without_a_guess():
            return Unknown(
                Reason.OTHER, f"no example, recipe or guess gives a value for {', '.join(lacking)}"
            )
        return Unknown(Reason.OTHER, "no example, recipe or guess gives it a tensor or a device")

    def run(self, recorded: Sequence[CallDraft]) -> tuple[Call, ...]:
        """Return the calls. Only the recipes, or else the first call, keep their size symbols."""
        self._add_recipes()
        growing = {
            index: scalable(self._op.name, call, self._bench) for index, (_, call) in enumerate(self._found)
        }
        if any(call.heavy for call in growing.values()):  # Its examples would cost even more.
            return tuple(self._thinned(growing))
        examples, constructors = example_drafts(self._target, self._bench)
        # Examples favour toy settings, so the defaults are what gets scaled.
        self._add_some(map(self._with_defaults, examples[:1]), 1)
        self._add_some(examples, _MAX_EXAMPLES)
        # A call that needs what earlier ones left, such as `compute`, comes late in its example.
        self._add_some((draft for draft in reversed(examples) if draft.earlier), 1)
        self._add_recorded(recorded)
        growing = growing or self._best_to_scale(constructors)
        if growing and not growing[min(growing)].random_weights:
            self._add_variants(self._found[min(growing)][0])
        if growing and not growing[min(growing)].heavy:
            draft, main = self._found[min(growing)]
            tried = (self._add_some(tries, 1) for tries in self._guesser.options(draft))
            list(islice(filter(None, tried), _MAX_OPTIONS))
            self._add_methods(draft, main)
            if self._add_photo(draft, self._reaches[min(growing)]):
                growing[len(self._found) - 1] = scalable(self._op.name, self._found[-1][1], self._bench)
        others = {i: frozen(call, call.sizes) for i, (_, call) in enumerate(self._found) if i not in growing}
        return tuple(self._thinned(growing | others))

    def _thinned(self, calls: dict[int, Call]) -> Iterator[Call]:
        """A call that runs only what earlier ones ran would show nothing new in a setting."""
        reached: set[object] = set()
        for index, call in calls.items():
            work = self._reaches[index].work
            # A setting changes tensors and dtypes, so a new argument of either kind counts too.
            # So does one with a known role, which gets real values.
            steps = {
                *((each.parameter, each.role.in_words) for each in self._moved_by(call) if each.role),
                *self._reaches[index].steps,
                *call.inputs,
                *({"dtype"} & {*(call.form or NO_FORM).arguments}),
            }
            is_repeat = bool(reached) and steps <= reached and call.origin != "recipe"
            is_huge = work.total_bytes > self._limits.work_gb * GB * _ROOM_FOR_SETTINGS
            reached |= steps
            yield self._traced(msgspec.structs.replace(call, plain_only=is_repeat or is_huge), index)

    def _traced(self, call: Call, index: int) -> Call:
        """Add what lets a sweep skip a setting, or run it on less data."""
        reach = self._reaches[index]
        ran = self.reached.trace(self._op.name, call, in_each_placement=index == 0)
        if call.costly and not call.plain_only:
            sizes = least_sizes(self._op.name, call, reach.steps.keys(), self._bench)
            call = msgspec.structs.replace(call, least_sizes=sizes)
        if call.plain_only or not ran:
            return call
        call = msgspec.structs.replace(call, idle_settings=self.reached.idle_settings(ran, reach))
        if call.costly or not (call.sizes or index == 0) or (call.form or NO_FORM).method:
            return call
        case = at_sizes(self._op.name, call, next(iter(call.builds)), index, BASE_SIZES)
        inputs = [
            (m.source, m.role and m.role.in_words) for m in Lines.of(case).moved if m.tensor is not None
        ]
        work = self.reached.work(case, ran)
        return msgspec.structs.replace(call, work=work and digest((work, inputs)))

    def _add_recipes(self) -> None:
        """A shipped recipe may be for another version. One of the user's is expected to work."""
        recipes = self._knowledge.recipes_for(self._op, self._target)
        unused = {} if any(recipes.values()) else dict.fromkeys(recipes, _MISFIT)
        for text, draft in recipes.items():
            known = len(self._errors)
            if draft and not self._add(draft):
                unused[text] = self._errors[-1] if len(self._errors) > known else _ADDS_NOTHING
        self.unused_recipes = {
            text: why for text, why in unused.items() if text in self._knowledge.users_recipes
        }

    def _add_recorded(self, drafts: Sequence[CallDraft]) -> None:
        """Keep the first that passes, and then those that reach code which no call has reached yet."""
        kept = 0
        for draft in drafts:
            reached = {step for reach in self._reaches for step in reach.steps}
            if kept == _MAX_RECORDED or self._knowledge.leaves_alone(draft.method or ""):
                continue
            earlier = tuple(call for call in draft.earlier if not self._knowledge.leaves_alone(call[0] or ""))
            # The calls that are derived from it must not inherit a test's `device=None`.
            if not self._add(self._with_device(replace(draft, earlier=earlier))):
                continue
            if kept and self._reaches[-1].steps.keys() <= reached:
                del self._found[-1], self._reaches[-1]
            else:
                kept += 1

    def _with_defaults(self, draft: CallDraft) -> CallDraft:
        if draft.constructor is None:
            return draft
        optional = {p.name for p in parameters_of(self._target) if p.default is not p.empty}
        required = {name: value for name, value in draft.constructor.items() if name not in optional}
        return replace(draft, constructor=required, sizes=BASE_SIZES)

    def _best_to_scale(self, constructors: list[Arguments]) -> dict[int, Call]:
        """Pick the call that grows along the most axes, guessing one if the examples do not."""
        candidates: list[Call] = []
        for _, call in self._found:
            candidates.append(scalable(self._op.name, call, self._bench))
            if candidates[-1].sizes.keys() >= {"B", "H"}:
                break
        else:
            with WorkLimit(self._limits.work_gb):
                if not any(call.origin == "recorded" for _, call in self._found):
                    self._guess(constructors)
            candidates += [
                scalable(self._op.name, call, self._bench) for _, call in self._found[len(candidates) :]
            ]
        ranked = sorted(
            enumerate(candidates), key=lambda pair: (not pair[1].trusted, pair[1].wild, -len(pair[1].sizes))
        )
        return dict(ranked[:1])

    def _add_variants(self, draft: CallDraft) -> None:
        self._add_some(self._guesser.variants(draft), self._limits.max_variants)
        # Where `device` may be left out, the op should take it from its tensors.
        called = called_parameters(self._target, draft.method)
        if any(p.name == "device" and p.default is None for p in called):
            arguments = {name: value for name, value in draft.arguments.items() if name != "device"}
            if self._scripts.call(self._op.name, self._target, replace(draft, arguments=arguments)).inputs:
                self._add(replace(draft, origin="option", arguments=arguments | {"device": "None"}))
        if self._chances:
            self._add(replace(draft, sizes=draft.sizes | {"B": _MIXED_BATCH}), chance=0.5)

    def _add_methods(self, draft: CallDraft, main: Call) -> None:
        """Call the other methods: on what the first call returns, as `inverse` wants, or on guesses."""
        if not inspect.isclass(self._target):
            return
        called = {found.method or entry_point(self._target) for found, _ in self._found}
        methods = [
            m for m in public_methods(self._target) if m not in called and not self._knowledge.leaves_alone(m)
        ]
        is_callable = draft.method is None
        for method in methods[:_MAX_METHODS]:
            parameters = called_parameters(self._target, method)
            needed = required(parameters)
            if is_callable and not needed and any(p.kind == p.VAR_POSITIONAL for p in parameters):
                # Such as a container's `inverse`, which takes all that the call returned.
                texts = (f"module.{method}({star}{main.invocation})" for star in ("", "*"))
                any(self._add_changed(draft, main, method, invocation=text) for text in texts)
            elif (
                is_callable
                and len(needed) == 1
                and accepts(needed[0], torch.zeros(()))
                and annotated_types(needed[0])
            ):
                self._add_changed(draft, main, method, invocation=f"module.{method}({main.invocation})")
            # What a callable class inherits is mostly the parts of its call, which ran already.
            elif not is_callable or method in vars(self._target):
                guesses = islice(self._guesser.drafts(method, draft.constructor), _GUESSES_A_METHOD)
                like_main = (
                    replace(g, origin="method", sizes=draft.sizes, factory=draft.factory) for g in guesses
                )
                if (
                    self._add_some(like_main, 1)
                    and Placement.AFTER_USE in self._found[-1][1].builds
                    and Placement.TO in main.builds
                ):
                    builds = self._scripts.moved_after(self._found[-1][1], main)
                    self._add_changed(draft, main, method, builds=builds)

    def _add_photo(self, draft: CallDraft, reach: Reach) -> bool:
        """A loop that reads from the device may end soon on noise, and run long on an image with contours."""
        reads = (times for (_, op, _), times in reach.steps.items() if short_name(op) in aten_facts.READS)
        name, source = next(iter(draft.arguments.items()), ("", ""))
        noise = re.fullmatch(r"torch\.rand\((.*), H, W\)", source)
        if not noise or max(reads, default=0) < _LOOP_READS:
            return False
        # A strip, since each round of such a loop works on the whole image.
        arguments = {
            key: substituted(text, {"H": "16", "W": "N"}.get) for key, text in draft.arguments.items()
        }
        arguments[name] = photo([*noise[1].split(", "), 16, "N"])
        return self._add(replace(draft, origin="option", arguments=arguments, sizes=BASE_SIZES))

    def _add_changed(self, draft: CallDraft, main: Call, method: str, **changes: Any) -> bool:
        """Add the first call with changed lines, if it passes."""
        call = msgspec.structs.replace(main, origin="method", **changes)
        if "invocation" in changes:  # The method now takes what the first call returns.
            form = CallForm(method=method, on_module=True, arguments=("*0",), inputs=tuple(main.inputs))
            call = msgspec.structs.replace(call, form=form)
        outline, builds = digest((method, main.outline, *changes)), dict(islice(call.builds.items(), 1))
        call = msgspec.structs.replace(call, outline=outline, builds=builds)
        with suppress(*CASE_ERRORS), Reach(self._limits.work_gb, self._bench.source) as reach:
            self._bench.run(make_case(self._op.name, call, next(iter(builds))), CPU)
            self._found.append((replace(draft, method=method), call))
            self._reaches.append(reach)
            return True
        return False

    def _guess(self, constructors: list[Arguments]) -> None:
        """Guess a call of the op itself, or else of its methods. One such as `compute` follows `update`."""
        entry = entry_point(self._target)
        is_callable = entry is None or any(
            entry in vars(base) for base in self._target.__mro__ if base is not nn.Module
        )
        called = "apply" if entry and issubclass(self._target, torch.autograd.Function) else None
        if is_callable and (self._guess_method(called, constructors) or self._found or entry is None):
            return
        methods = [
            m for m in public_methods(self._target) if m != entry and not self._knowledge.leaves_alone(m)
        ]
        needs_nothing = [m for m in methods if not required(called_parameters(self._target, m))]
        found, preparing = 0, None
        for method in methods:
            if found < _MAX_FIRST_METHODS and self._guess_method(method, constructors):
                found += 1
                if self._returned_nothing and method not in needs_nothing:
                    preparing = preparing or self._found[-1][0]
        if preparing:  # It returned nothing, so it has changed the object. Another method may tell how.
            earlier = ((preparing.method, preparing.arguments),) * 2
            asking = (replace(preparing, method=m, arguments={}, earlier=earlier) for m in needs_nothing)
            self._add_some(asking, _MAX_FIRST_METHODS)

    def _guess_method(self, method: str | None, constructors: list[Arguments]) -> bool:
        """Try the likeliest guesses. If none passes, do what their errors ask for."""
        failed: dict[str, CallDraft] = {}

        def passes(draft: CallDraft) -> bool:
            known = len(self._errors)
            if not (added := self._add(draft)) and len(self._errors) > known:
                failed.setdefault(self._errors[-1], draft)
            return added

        for constructor in (*constructors[:1], None):
            if any(map(passes, islice(self._guesser.drafts(method, constructor), self._limits.max_guesses))):
                return True
        mended, tries = set[str](), 0
        while tries < _MAX_MENDS and (errors := [error for error in failed if error not in mended]):
            mended.add(errors[-1])
            for draft in mends(failed[errors[-1]], errors[-1], self._target):
                tries += 1
                if passes(draft):
                    return True
        return False

    def _add_some(self, drafts: Iterable[CallDraft], limit: int) -> int:
        return len(list(islice(filter(self._add, drafts), limit)))

    def _add(self, draft: CallDraft, chance: float = 1.0) -> bool:
        if self._refusal and draft.origin == "guess" and not self._found:
            return False  # Other arguments would ask for the same download, or as much work.
        if draft.constructor is not None:
            draft = replace(draft, constructor=draft.constructor | dict.fromkeys(self._chances, repr(chance)))
        stood_in = Weights.stood_in
        room = _ROOM_FOR_RECIPES if draft.origin == "recipe" else 1
        limit = Reach(self._limits.work_gb * room, self._bench.source)
        try:
            with limit, self.reached.tracing() if draft.origin == "recipe" else nullcontext():
                call = self._checked_either_way(self._with_device(draft))
        except Refused as refusal:
            self._refusal = refusal.why
            self._errors.append(str(refusal))
            return False
        except CASE_ERRORS as error:
            self._errors.append(first_line(error) + " (with random weights)" * (Weights.stood_in > stood_in))
            return False
        if call:
            is_model = limit.work.total_bytes > self._limits.work_gb * GB or Weights.stood_in > stood_in
            load = max(limit.work.total_bytes / _HEAVY_BYTES, limit.steps.total() / _HEAVY_CALLS)
            call = msgspec.structs.replace(
                call,
                outline=self._scripts.outline(self._target, draft),
                wild=call.wild and not self._resembles_a_known_call(call),
                builds=_placements_worth_trying(call, is_model=is_model),
                heavy=is_model or load > 1,
                costly=load > _COSTLY_SHARE,
                random_weights=is_model,
            )
            self._found.append((draft, call))
            self._reaches.append(limit)
        return call is not None

    def _moved_by(self, call: Call) -> tuple[Moved, ...]:
        return Lines.of(make_case(self._op.name, call, next(iter(call.builds)))).moved

    def _resembles_a_known_call(self, call: Call) -> bool:
        def ranks(of: Call) -> list[int]:
            return [len(each.shape) for each in self._moved_by(of) if each.is_float][:1]

        return any(ranks(known) == ranks(call) for _, known in self._found if not known.wild)

    def _with_device(self, draft: CallDraft) -> CallDraft:
        """Name the device wherever the op asks for one."""

        def named(arguments: Arguments, parameters: list[inspect.Parameter]) -> Arguments:
            takes_device = "device" in (*arguments, *(parameter.name for parameter in parameters))
            is_left_out = draft.origin == "option" and arguments.get("device") == "None"
            return (
                arguments | {"device": "torch.device(device)"}
                if takes_device and not is_left_out
                else arguments
            )

        constructor = (
            None if draft.constructor is None else named(draft.constructor, parameters_of(self._target))
        )
        arguments = named(draft.arguments, called_parameters(self._target, draft.method))
        return replace(draft, constructor=constructor, arguments=arguments)

    def _checked_either_way(self, draft: CallDraft) -> Call | None:
        call = self._scripts.call(self._op.name, self._target, draft)
        try:
            return self._checked(call)
        except Exception:
            # A module whose `.to` is broken even for the CPU can still be used where it was built.
            unmoved = self._scripts.unmoved(call, self._target)
            if checked := unmoved and self._checked(unmoved):
                return checked
            raise

    def _checked(self, call: Call) -> Call | None:
        """Run a call on the CPU. Return None if it repeats another, or never names the device."""
        case = make_case(self._op.name, call, next(iter(call.builds)))
        text = f"{case.setup}\n{case.invocation}"
        if text in self._tried or not re.search(r"\bdevice\b", text):
            return None
        self._tried.add(text)
        with self._bench.on(CPU):
            prepared = Prepared(case, CPU, 0)
            before, module = torch.get_rng_state(), prepared.variables.get("module")
            held = dict(named_tensors(module, ""))
            try:
                self._returned_nothing = prepared.invoke() is None
            except Exception as error:
                if not call.inputs or not insists_on_cuda(error, self._bench):
                    raise
        builds = self._scripts.with_placements(call, module)
        keeps_more = any(tensor is not held.get(name) for name, tensor in named_tensors(module, ""))
        if keeps_more and Placement.TO in builds and (not self._found or call.origin == "method"):
            builds |= self._scripts.moved_after(call, call)
        # `torch.equal` would show in the call's trace, as a read from the device.
        has_drawn = not np.array_equal(before, torch.get_rng_state())
        return msgspec.structs.replace(call, builds=builds, random=has_drawn)


def _placements_worth_trying(call: Call, *, is_model: bool) -> dict[Placement, str]:
    """The first call shows how a module takes each placement, so its options and methods need few."""
    if is_model:
        return dict(islice(call.builds.items(), 1))
    if call.origin not in ("option", "method"):
        return call.builds
    kept = [next(iter(call.builds)), Placement.ARGUMENTS, *[Placement.AFTER_USE] * (call.origin == "method")]
    return {name: lines for name, lines in call.builds.items() if name in kept}


def _is_chance(default: Any) -> bool:
    return type(default) is float and 0 <= default <= 1
