"""What an op's name and documentation say is meant, so that it is no fault."""

import inspect
import re
from collections.abc import Sequence

from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.catalog.discovery import resolve

_FOR_THE_HOST = re.compile(
    r"\b(to|on|returns?|as) (a |the )?(cpu|numpy|host)\b|^cpu\b|\bhost memory", re.IGNORECASE
)
_MAKES_SAMPLES = re.compile(r"^(create|make|generate|get)_\w*(random|sample|dummy|example|fake|synthetic)")
_COMPARES = re.compile(r"\b(than|unlike|same as)\b", re.IGNORECASE)  # "faster than on the CPU"
_LIMIT = re.compile(
    r"\b(not supported|unsupported|overflows?|underflows?|NaN|loses?|cannot|limited)\b"
    r"|\b(divided by|rescaled|clamped|saturates?|(not |non-)differentiable)\b"
    r"|\braises?\W+((an?\W+)?[\w:]*\W*\w*Error|for|on|with|in)\b"
)
_NO_GRADIENT = re.compile(
    r"\b(no|not|non|without|stops?|blocks?)\b.{0,40}(gradient|differentiable|autograd)"
    r"|gradients?\b.{0,40}\b(no|not|zero)\b|detach|no_grad|inference",
    re.IGNORECASE,
)


def gives_host_data(case: Case) -> bool:
    """Tell whether the documentation of what a case calls says that it gives something for the host."""
    target = resolve(case.op)
    called = getattr(target, case.form.method or "", target)
    summary, *paragraphs = (inspect.getdoc(called) or "").split("\n\n")
    of_the_result = (
        text for text in paragraphs if re.match(r"\s*:?(returns?|outputs?)\b", text, re.IGNORECASE)
    )
    sentences = " ".join((called.__name__, summary, *of_the_result)).replace("_", " ").split(". ")
    return any(map(_names_the_host, sentences))


def makes_samples(case: Case) -> bool:
    return bool(_MAKES_SAMPLES.search(case.called))


def works_on_the_host(case: Case, frames: Sequence[Frame], bench: Bench) -> bool:
    return any(map(_names_the_host, _sentences(case, frames, bench)))


def has_no_gradient(case: Case, frames: Sequence[Frame], bench: Bench) -> bool:
    return gives_host_data(case) or any(map(_NO_GRADIENT.search, _sentences(case, frames, bench)))


def states_a_limit(setting: re.Pattern[str], case: Case, frames: Sequence[Frame], bench: Bench) -> bool:
    """Tell whether one sentence names both a setting and something that goes wrong."""
    return any(setting.search(said) and _LIMIT.search(said) for said in _sentences(case, frames, bench))


def leaves_it_to_autocast(frame: Frame, bench: Bench) -> bool:
    """Tell whether a function's comments speak of autocast, while its code does not turn that off."""
    text = bench.source.text_at(frame)
    return bool(re.search(r"#.*autocast", text)) and not re.search(r"(?m)^\s*(with |@).*autocast", text)


def _names_the_host(sentence: str) -> bool:
    return bool(_FOR_THE_HOST.search(sentence)) and not _COMPARES.search(sentence)


def _sentences(case: Case, frames: Sequence[Frame], bench: Bench) -> list[str]:
    """Return those of the op's docstring, and of the functions on a stack."""
    texts = [inspect.getdoc(resolve(case.op)) or "", *map(bench.source.docstring_at, frames)]
    return [" ".join(sentence.split()) for text in texts for sentence in re.split(r"(?<=\.)\s", text)]
