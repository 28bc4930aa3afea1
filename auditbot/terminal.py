"""The terminal. Text from a library, an error or an issue stays text on it."""

import io
import re
import sys

from rich.console import Console

# Control characters, and those that reorder text; a tab and a line feed are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# What a GitHub runner would take for a command in a job's log.
_RUNNER_COMMAND = re.compile(r"^([ \t]*:)(:)|(#)(#\[)", re.MULTILINE)


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # An ASCII log must not fail on × or µ.
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: str) -> str:
    text = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return _RUNNER_COMMAND.sub(lambda found: " ".join(filter(None, found.groups())), text)


def say(text: str) -> None:
    """Print a result."""
    console().print(plain(text))


def note(text: str) -> None:
    """Print progress or a warning, apart from the results."""
    console(stderr=True).print(plain(text))
