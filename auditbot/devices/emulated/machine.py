"""How the emulator answers code that asks which devices this machine has."""

import functools
import platform
import sys
from collections.abc import Callable
from typing import Any

import torch

_PLATFORM = sys.platform


@functools.cache  # Like the original, whose __wrapped__ is read by dynamo.
def _is_available() -> bool:
    return True


def _is_asked_by_a_library(about: str) -> bool:
    """torch and Python need the truth. `about` must be in the name of the function that asks."""
    caller = sys._getframe(2)
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return (
        package != "torch"
        and package not in sys.stdlib_module_names
        and about in caller.f_code.co_name.lower()
    )


def _telling_libraries(answer: object, original: Callable[..., Any], about: str = "") -> Callable[..., Any]:
    @functools.wraps(original)
    def ask(*args: Any, **kwargs: Any) -> Any:
        return answer if _is_asked_by_a_library(about) else original(*args, **kwargs)

    return ask


class _Platform(str):
    """`sys.platform`, which equals "darwin" for a function that picks a device."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == ("darwin" if _is_asked_by_a_library("device") else _PLATFORM)

    def __ne__(self, other: object) -> bool:
        return other != ("darwin" if _is_asked_by_a_library("device") else _PLATFORM)


@functools.cache
def answers_of_a_mac() -> list[tuple[object, dict[str, Any]]]:
    """Return each module with the attributes to replace in it."""

    def told(module: object, about: str = "", **answers: object) -> tuple[object, dict[str, Any]]:
        return module, {n: _telling_libraries(a, getattr(module, n), about) for n, a in answers.items()}

    on_mps = {
        "is_available": _is_available,
        "device_count": lambda: 1,
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
        # The device shares the CPU's random stream, so that results can be compared.
        "get_rng_state": lambda device="mps": torch.get_rng_state(),
        "set_rng_state": lambda state, device="mps": torch.set_rng_state(state),
    }
    return [
        (torch.mps, on_mps),
        (torch.backends.mps, {"is_available": _is_available}),
        told(torch.backends.mps, is_built=True),
        told(torch.cuda, is_available=False),
        told(
            torch.accelerator,
            current_accelerator=torch.device("mps"),
            current_device_index=0,
            device_count=1,
            is_available=True,
            synchronize=None,
        ),
        told(platform, "device", system="Darwin", machine="arm64"),
        (sys, {"platform": _Platform(_PLATFORM)}),
    ]
