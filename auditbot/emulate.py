"""`python -m auditbot.emulate` runs a script or a module on the emulated MPS device."""

import importlib.util
import runpy
import sys
import traceback
from pathlib import Path
from types import TracebackType

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("target", metavar="(SCRIPT | -m MODULE)")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def main(is_module: bool, target: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT or MODULE with "mps" emulated on the CPU. All that follows its name is passed to it."""
    if not is_module:
        click.Path(exists=True, dir_okay=False).convert(target, None, None)
    from auditbot.devices.emulated.device import EmulatedMps

    device = EmulatedMps(has_own_stream=True)
    device.start()
    sys.excepthook = print_without_the_emulator
    with device.active():
        run_program(target, arguments, is_module=is_module)


def run_program(target: str, arguments: tuple[str, ...], *, is_module: bool) -> None:
    """Run a script or a module as `python` would."""
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    if is_module:
        _require_module(target)  # It imports the parent packages, which may ask for the device.
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def print_without_the_emulator(
    kind: type[BaseException], error: BaseException, steps: TracebackType | None
) -> None:
    """Print an error from the script's first frame on, without auditbot's frames."""
    frames = [frame for frame, _ in traceback.walk_tb(steps)]
    first = max(
        (n + 1 for n, frame in enumerate(frames) if frame.f_globals.get("__name__") == "runpy"), default=0
    )
    shown = traceback.TracebackException(kind, error, steps)
    shown.stack[:] = [
        line for line in shown.stack[first:] if not Path(line.filename).is_relative_to(Path(__file__).parent)
    ]
    shown.print()


def _require_module(name: str) -> None:
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The package is there, and something that it imports is not.
        spec = None
    if not spec:
        raise click.UsageError(f"No module named {name!r}. Install it, or put its folder on PYTHONPATH.")
    if spec.submodule_search_locations is not None:
        _require_module(f"{name}.__main__")


if __name__ == "__main__":
    main()
