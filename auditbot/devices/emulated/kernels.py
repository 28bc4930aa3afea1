"""Which aten ops have an MPS kernel, from the table that the installed torch was built from."""

import functools
from importlib.resources import files
from typing import Any, Literal

import torch
import yaml

from auditbot.devices.emulated import facts
from auditbot.reading import YAML_LOADER

# explicit and implicit are torch's two kinds of composite: the answer lies with what they call.
Support = Literal["native", "explicit", "implicit", "missing"]

_EXPLICIT_KEYS = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}


@functools.cache
def entries() -> dict[str, str]:
    """Return each overload's YAML text. Parsing them all would slow every worker's start."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {text.partition("(")[0]: f"- func: {text}" for text in table.split("\n- func: ")[1:]}


@functools.cache
def support(overload: str) -> tuple[Support, str]:
    """Return how MPS serves an overload such as "add.Tensor", and the name that its error would give."""
    if overload not in entries():
        return "explicit", overload  # Generated variants forward to a listed one.
    entry = _parsed(overload)
    keys = _dispatch_keys(entry)
    delegate = entry.get("structured_delegate")
    if "MPS" in keys or _is_registered_from_python(overload):
        return "native", overload
    if delegate and "MPS" in _dispatch_keys(_parsed(delegate)):
        return "native", overload
    if keys & _EXPLICIT_KEYS:
        return "explicit", overload
    if delegate:
        return support(delegate)
    names_no_kernel = not entry.keys() & {"dispatch", "structured", "ufunc_inner_loop"}
    return "implicit" if names_no_kernel or "CompositeImplicitAutograd" in keys else "missing", overload


def falls_back(name: str) -> bool:
    return name in facts.FALLBACKS and support(facts.FALLBACKS[name])[0] == "missing"


def _parsed(overload: str) -> dict[str, Any]:
    [entry] = yaml.load(entries()[overload], YAML_LOADER)
    return dict(entry)


def _dispatch_keys(entry: dict[str, Any]) -> set[str]:
    return {key.strip() for keys in entry.get("dispatch") or () for key in keys.split(",")}


def _is_registered_from_python(overload: str) -> bool:
    # The emulator's own kernels are on the MPS key too, but only for ops that take a device.
    return overload in facts.PYTHON_KERNELS or (
        not takes_device(overload)
        and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", "MPS")
    )


def op_of(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def takes_device(overload: str) -> bool:
    return "Device? device" in entries()[overload].partition("\n")[0]
