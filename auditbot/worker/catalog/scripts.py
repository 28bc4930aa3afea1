"""Writes a draft as lines of Python that put its tensors, and its module, on `device`."""

import ast
import importlib
import importlib.util
import inspect
import keyword
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.config.schema import LibraryConfig
from auditbot.records.base import digest
from auditbot.records.cases import Call, CallForm, Placement
from auditbot.worker.catalog.drafts import (
    BASE_SIZES,
    Arguments,
    CallDraft,
    called_parameters,
    parameters_of,
    substituted,
    written,
)
from auditbot.worker.tensors import named_tensors

_MOVE = "{}.to(device)"
# The names that cases, reproducers and tests use themselves.
_OWN_VARIABLES = ("device", "module", "result", "expected", "output", "loss", "torch", "child")


class Scripts:
    def __init__(self, library: str, config: LibraryConfig) -> None:
        """Make it right after the library is imported, when only what it loads itself is loaded."""
        self._library = library
        self._package = library.partition(".")[0]
        self._config = config
        self._loaded_with_library = set(sys.modules)

    def evaluate(self, source: str, sizes: dict[str, int]) -> Any:
        variables = {"device": "cpu", **sizes}
        exec(self._imports(source), variables)
        return eval(source, variables)

    def call(self, name: str, target: Any, draft: CallDraft) -> Call:
        """Return a draft as a call with its first placement. It may not run."""
        inputs, arguments = self._hoisted(draft.arguments, draft.sizes)
        method = f".{draft.method}" if draft.method else ""
        callee = name if draft.constructor is None else "module"
        invocation = f"{callee}{method}({written(arguments, called_parameters(target, draft.method))})"
        builds = {Placement.FUNCTION: ""} if draft.constructor is None else self._builds(name, target, draft)
        for number, (name_before, given) in enumerate(draft.earlier, 1):
            more, passed = self._hoisted(given, draft.sizes, suffix=f"_{number}")
            line = f"module{f'.{name_before}' if name_before else ''}"
            line += f"({written(passed, called_parameters(target, name_before))})"
            inputs, builds = inputs | more, {way: f"{lines}\n{line}" for way, lines in builds.items()}
        # Some constructors ignore the default, so a module is moved too, as its users must.
        values = {variable: self.evaluate(text, draft.sizes) for variable, text in inputs.items()}
        modules = [f"{v} = {inputs[v]}" for v, value in values.items() if isinstance(value, nn.Module)]
        lines = ["torch.set_default_device(device)", *modules, next(iter(builds.values()))]
        builds[Placement.DEFAULT_DEVICE] = "\n".join(lines).strip()
        text = "\n".join([*inputs.values(), *builds.values(), invocation])
        is_method = draft.constructor is not None and draft.method is not None  # It works on `self`.
        form = CallForm(
            method=draft.method,
            on_module=draft.constructor is not None,
            arguments=tuple(arguments),
            inputs=tuple(inputs),
            main_input=None if is_method else next(iter(arguments.values()), None),
        )
        return Call(
            origin=draft.origin,
            trusted=draft.trusted,
            wild=draft.is_wild,
            random=False,
            sizes={symbol: size for symbol, size in draft.sizes.items() if re.search(rf"\b{symbol}\b", text)},
            imports=self._imports(text),
            inputs=inputs,
            builds=builds,
            invocation=invocation,
            form=form,
        )

    def outline(self, target: Any, draft: CallDraft) -> str:
        """Return a digest of what makes two calls equivalent: see `CallId.outline`.

        The sizes and values of tensors are left out, and so are the numbers of required arguments.
        An edit of a docstring's example mostly changes only those.
        """

        def sketch(arguments: Arguments, parameters: list[inspect.Parameter]) -> dict[str, object]:
            required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
            sketched: dict[str, object] = {}
            for name, source in sorted(arguments.items()):
                value = self.evaluate(source, draft.sizes) if "torch" in source else ()
                tensors = named_tensors(value, "", depth=2)
                text = re.sub(r"\b([\d.]+|[BHWN])\b", "N", source) if name in required else source
                sketched[name] = [(str(tensor.dtype), tensor.dim()) for _, tensor in tensors] or text
            return sketched

        built = sketch(draft.constructor or {}, parameters_of(target))
        return digest((draft.method, built, sketch(draft.arguments, called_parameters(target, draft.method))))

    def _hoisted(
        self, arguments: Arguments, sizes: dict[str, int], suffix: str = ""
    ) -> tuple[dict[str, str], Arguments]:
        """Give each argument that holds a tensor a variable, so that making it is not measured."""
        taken = {*_OWN_VARIABLES, self._package, *BASE_SIZES}
        inputs, passed = {}, dict(arguments)
        for name, source in arguments.items():
            if (moved := self._moved(source, sizes)) != _normal(source):
                variable = name.replace("*", "input") + suffix
                variable += "_in" if variable in taken or keyword.iskeyword(variable) else ""
                inputs[variable], passed[name] = moved, variable
        return inputs, passed

    def _moved(self, source: str, sizes: dict[str, int]) -> str:
        """Make each tensor on the CPU and then move it, so that both devices get the same values."""
        evaluate = self.evaluate

        class Move(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                if not isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript | ast.UnaryOp):
                    return self.generic_visit(node)
                value = evaluate(ast.unparse(node), sizes)
                if isinstance(value, Tensor):
                    # A library may make float64 the default, but its users' images are still float32.
                    is_wide = value.dtype == torch.get_default_dtype() == torch.float64
                    return _with_move(node, ".float()" if is_wide else "")
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
                    node = self.generic_visit(node)
                return _with_move(node) if isinstance(value, nn.Module) else node

        return ast.unparse(Move().visit(ast.parse(source, mode="eval")))

    def _builds(self, name: str, target: Any, draft: CallDraft) -> dict[Placement, str]:
        """Return each documented way for a module to reach the device. The first is the usual one."""
        parameters, mode = parameters_of(target, draft.factory), ".eval()" if draft.in_eval_mode else ""
        name += f".{draft.factory}" if draft.factory else ""

        def built(write: Callable[[str], str]) -> str:
            arguments = {key: write(source) for key, source in (draft.constructor or {}).items()}
            return f"module = {name}({written(arguments, parameters)}){mode}"

        plain, placed = built(_normal), built(lambda source: self._moved(source, draft.sizes))
        if not issubclass(target, nn.Module):
            return {Placement.FUNCTION if placed == plain else Placement.ARGUMENTS: placed}
        builds = {Placement.TO: _MOVE.format(plain)}
        if placed != plain:
            builds[Placement.ARGUMENTS] = _MOVE.format(placed)
        return builds | {Placement.INPUTS: placed}

    def unmoved(self, call: Call, target: Any) -> Call | None:
        """Return the call without `.to(device)`, if the library lets such a module stay where it is."""
        may_stay = any(hasattr(target, name) for name in self._config.placement_methods)
        if may_stay and Placement.INPUTS in call.builds:
            return replace(call, builds={Placement.INPUTS: call.builds[Placement.INPUTS]})
        return None

    def with_placements(self, call: Call, module: Any) -> dict[Placement, str]:
        """Return the builds that suit a module, now that it has been built."""
        builds = dict(call.builds)
        builds.pop(Placement.INPUTS, None)
        if not isinstance(module, nn.Module):
            return builds
        for method, arguments in self._config.placement_methods.items():
            if call.inputs and hasattr(module, method) and next(module.parameters(), None) is None:
                builds[Placement.INPUTS] = call.builds[Placement.INPUTS]
            if Placement.TO in builds and any(hasattr(child, method) for child in module.modules()):
                each = f'for child in module.modules():\n    if hasattr(child, "{method}"):\n'
                builds[Placement(method)] = (
                    f"{builds[Placement.TO]}\n{each}        child.{method}({arguments})"
                )
        return builds

    def moved_after(self, use: Call, call: Call) -> dict[Placement, str]:
        """Return the build in which a module first serves `use` on the CPU, and so may keep tensors."""
        built = call.builds[Placement.TO].partition("\n")[0].removesuffix(_MOVE.format(""))
        on_cpu = substituted(use.invocation, use.inputs.get).replace(_MOVE.format(""), "")
        return {Placement.AFTER_USE: f"{built}\n{on_cpu}\nmodule = {_MOVE.format('module')}"}

    def _imports(self, source: str) -> str:
        modules = {self._library, *re.findall(r"\b(numpy)\.array\(", source)}
        for name in re.findall(rf"\b{self._package}(?:\.\w+)+", source):
            module = name
            while module not in self._loaded_with_library and not _is_importable(module):
                module = module.rpartition(".")[0]
            if module not in self._loaded_with_library:
                modules.add(module)
        return "\n".join(f"import {module}" for module in ("torch", *sorted(modules)))


def _is_importable(name: str) -> bool:
    with suppress(ImportError, AttributeError, ValueError):
        parent, _, last = name.rpartition(".")
        # A function may have taken the name of the module that defines it.
        is_shadowed = callable(getattr(importlib.import_module(parent), last, None))
        return not is_shadowed and importlib.util.find_spec(name) is not None
    return False


def _normal(source: str) -> str:
    return ast.unparse(ast.parse(source, mode="eval"))


def _with_move(node: ast.AST, cast: str = "") -> ast.expr:
    return ast.parse(_MOVE.format(f"({ast.unparse(node)}){cast}"), mode="eval").body
