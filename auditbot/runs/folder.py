"""The run folder, where the measuring half and the triage half meet. Every write to `--out` is made here.

Two rules protect the user:

- A file is replaced, moved or deleted only if its content shows that auditbot wrote it: see `is_own`.
- Stored code is run only if it bears the seal of this user's key: see `is_sealed`.
"""

import fcntl
import functools
import hmac
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.reading import MAX_JSON_BYTES, parse_json, read_json, read_text
from auditbot.records.base import Record, to_json
from auditbot.records.findings import Finding, FindingsFile
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Run, Sweep
from auditbot.records.verdicts import Reason, Unknown
from auditbot.terminal import note

RUN = "run.json"
JOURNAL = "results.jsonl"
FINDINGS = "findings.json"
PLAN = "plan.json"
COMPARISON = "compare.json"
REPORT = "report.html"
DRAFTS = "drafts"
FIXES = "fixes"
RECORDING = "recorded-calls"
PARTIAL_RECORDING = f"{RECORDING}.partial"
BASELINE = "baseline"  # the sweep that the Action compares this one with
PREVIOUS = "previous"
KNOWN_CALLS = "known-calls.json"  # stays in the folder when a new run replaces the old
REVIEW, REVIEW_TEXT = "review.json", "review.md"
BISECTION, BISECT_PROGRESS = "bisect.json", "bisect-progress.json"

# What each command writes, for `prepare`.
OF_SWEEP = (RUN, JOURNAL, FINDINGS, REPORT, FIXES, KNOWN_CALLS)
OF_REPLAY = (RUN, JOURNAL, FINDINGS, REPORT, RECORDING, PARTIAL_RECORDING)
OF_TRIAGE = (PLAN, REPORT, DRAFTS, f"{DRAFTS}/tracker.md", f"{DRAFTS}/torch-tracker.md")
OF_REVIEW = (FINDINGS, COMPARISON, FIXES, REVIEW, REVIEW_TEXT)
OF_BISECT = (BISECTION, BISECT_PROGRESS)

# The keys that every release has written to each JSON file, beside "format".
_KEYS = {
    RUN: {"id", "started", "environment", "options", "ops"},
    FINDINGS: {"findings"},
    PLAN: {"decisions", "halted", "problems"},
    COMPARISON: {"new", "fixed", "slower", "faster"},
    KNOWN_CALLS: {"calls", "merits"},
    REVIEW: {"base", "places"},
    BISECTION: {"finding", "first_new", "last_old"},
    BISECT_PROGRESS: {"key", "cases"},
}
_RECORDED_FILE = re.compile(r".+\.(calls\.jsonl|values|tally\.json)|pytest\.log|running|\..+\.partial")
# The files that lead to running code, each with the key that its seal covers.
_SEALED = {RUN: "id", KNOWN_CALLS: "calls", BISECT_PROGRESS: "cases"}

_REMEDY = "Use a folder that auditbot wrote, or sweep again."


def is_own(path: Path) -> bool:
    """Tell by its content whether auditbot wrote a file. It never writes a link."""
    name = path.name
    try:
        if path.is_symlink():
            return False
        if name in (DRAFTS, FIXES, PREVIOUS):  # These may hold a person's files too.
            return path.is_dir()
        if name in (RECORDING, PARTIAL_RECORDING):
            return all(child.is_file() and _RECORDED_FILE.fullmatch(child.name) for child in path.iterdir())
        if not path.is_file():
            return False
        if name == JOURNAL:
            return _is_own_journal(path)
        text = read_text(path, MAX_JSON_BYTES, errors="replace")
        return _is_own_json(name, json.loads(text)) if name in _KEYS else _is_own_text(path, text)
    except (OSError, InputError, ValueError, RecursionError):
        return False


def _is_own_json(name: str, data: Any) -> bool:
    if not isinstance(data, dict) or not {"format", *_KEYS[name]} <= data.keys():
        return False
    # People write findings in this format too, for --findings, but not with all of these keys.
    findings = data["findings"] if name == FINDINGS else []
    return isinstance(findings, list) and all(
        isinstance(finding, dict) and {"sightings", "evidence"} <= finding.keys() for finding in findings
    )


def _is_own_journal(path: Path) -> bool:
    with path.open("rb") as lines:
        first = lines.readline()
    if first.endswith(b"\n"):
        entry = json.loads(first)
        return isinstance(entry, dict) and {"op", "step", "outcome"} <= entry.keys()
    # It is empty, or its first write was cut off.
    return b'{"op":'.startswith(first[:6]) and is_own(path.with_name(RUN))


def _is_own_text(path: Path, text: str) -> bool:
    if re.fullmatch(r"test_[0-9a-f]{16}\.py", path.name):
        return 'device = "' in text
    if re.fullmatch(r"[0-9a-f]{16}\.patch", path.name):
        return "\n+++ b/" in text
    if _signature(path) in text:
        return True
    # The first two releases signed only their drafts.
    if path.name == REPORT:
        return " · auditbot</title>" in text and "Content-Security-Policy" in text
    return path.name == REVIEW_TEXT and text.startswith("## Review: ") and is_own(path.with_name(REVIEW))


def _signature(path: Path) -> str:
    """Return the comment that ends a page of ours. It holds the file's name, so a copy is left alone."""
    return f"<!-- auditbot draft {path.name} -->"


def require_own(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path) and not is_own(path):
            raise InputError(
                f"{path} is in the way, and auditbot did not write it, so it is left as it is. "
                "Move it, or choose another --out."
            )


def _own_files(folder: Path) -> list[Path]:
    return list(filter(is_own, folder.glob("*"))) if is_own(folder) else []


@functools.cache
def _key() -> bytes:
    """Return this user's secret, which is made on first use."""
    made = secrets.token_bytes(32)
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "auditbot", "key")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new, suppress(FileExistsError):
                new.write(made)
                os.link(new.name, path)  # Of two commands that start at once, the first one's key stays.
        if key := path.read_bytes():
            return key
        problem = f"{path} is empty"
    except (OSError, RuntimeError) as error:
        problem = str(error)
    note(f"Note: no key can be kept ({problem}), so this run cannot be resumed. Set XDG_STATE_HOME.")
    return made


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "auditbot")


def seal(data: object) -> str:
    return hmac.digest(_key(), msgspec.json.encode(data, order="sorted"), "sha256").hex()[:32]


def is_sealed(path: Path) -> bool:
    """Tell whether this user's auditbot wrote the code that a file holds. A journal has a seal a line."""
    try:
        if path.name == JOURNAL:
            return all(entry.pop("seal") == seal(entry) for _, entry in _journal_entries(path))
        data = json.loads(read_text(path, MAX_JSON_BYTES))
        return bool(data["seal"] == seal(data[_SEALED[path.name]]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False


def journal_line(measurement: Measurement) -> str:
    entry = json.loads(to_json(measurement))
    return to_json(entry | {"seal": seal(entry)}).decode() + "\n"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def prepare(folder: Path, names: Iterable[str], *, hide_from_git: bool = False) -> None:
    """Make the folder, and prove before any work starts that these files can be written there."""
    is_new = not os.path.lexists(folder)
    require_own(*(folder / name for name in names))
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    if is_new and hide_from_git:
        write_text(folder / ".gitignore", "*\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second sweep out of a folder."""
    with ExitStack() as held:
        try:
            held.enter_context(flocked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(
                f"Another sweep is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        yield


@contextmanager
def flocked(folder: Path, how: int) -> Iterator[None]:
    """Hold a lock on a folder. It ends with this process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, how)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


def _of_a_run(folder: Path) -> list[Path]:
    """Return the parts of the run in a folder that auditbot wrote. Without the last, it is no run."""
    parts = (folder / name for name in (JOURNAL, FINDINGS, PLAN, RECORDING, COMPARISON, REPORT, RUN))
    return [*_own_files(folder / DRAFTS), *_own_files(folder / FIXES), *filter(is_own, parts)]


def moves_to_previous(folder: Path) -> dict[Path, Path]:
    """Return where each part of the folder's run would go. Refuse if a person's file is there."""
    if not is_own(folder / RUN) and not is_own(folder / JOURNAL):
        return {}
    moves = {part: folder / PREVIOUS / part.relative_to(folder) for part in _of_a_run(folder)}
    require_own(folder / PREVIOUS, *{target.parent for target in moves.values()}, *moves.values())
    return moves


def set_aside(folder: Path) -> None:
    """Move the run in a folder to `previous/`, in place of the run that was there."""
    if not (moves := moves_to_previous(folder)):
        return
    with writing_to(folder / PREVIOUS):
        for older in _of_a_run(folder / PREVIOUS):
            remove(older)
        for part, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            part.rename(target)
    for name in (DRAFTS, FIXES):
        with suppress(OSError):  # It stays if it holds a person's files.
            (folder / name).rmdir()


def remove(path: Path) -> None:
    """Delete a file of auditbot's, or a recording, if it is there."""
    require_own(path)
    with writing_to(path.parent):
        if path.name in (RECORDING, PARTIAL_RECORDING) and path.exists():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def replace_file(path: Path, text: str) -> None:
    """Replace any file in one step, so that a killed process leaves the old one whole."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing_to(path.parent):
        try:
            partial.write_text(text, encoding="utf-8", errors="replace")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a file in `--out`, in such a way that `is_own` will know it."""
    require_own(path)
    replace_file(path, f"{text}\n{_signature(path)}\n" if path.suffix in (".md", ".html") else text)


def write_json(path: Path, record: Record) -> None:
    encoded = to_json(record)
    if path.name in _SEALED:
        data = json.loads(encoded)
        encoded = to_json(data | {"seal": seal(data[_SEALED[path.name]])})
    write_text(path, msgspec.json.format(encoded).decode() + "\n")


def write_findings(folder: Path, findings: Iterable[Finding]) -> None:
    write_json(folder / FINDINGS, FindingsFile(findings=tuple(findings)))


def write_files(folder: Path, texts: dict[str, str]) -> None:
    """Write the drafts or the fixes, by name, in the place of earlier ones. A person's files stay."""
    require_own(folder, *(folder / name for name in texts))
    with writing_to(folder):
        for path in _own_files(folder):
            path.unlink()
        if texts:
            folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        write_text(folder / name, text)


def write_fixes(folder: Path, findings: Iterable[Finding]) -> None:
    """Write each finding's test and its best patch."""
    texts = {}
    for finding in findings:
        if (evidence := finding.evidence) and re.fullmatch("[0-9a-f]{16}", finding.id):
            if evidence.test:
                texts[f"test_{finding.id}.py"] = evidence.test.source
            if fix := next((fix for fix in evidence.fixes if fix.on_a_copy), None):
                texts[f"{finding.id}.patch"] = f"{fix.rewrite.diff}\n"
    write_files(folder / FIXES, texts)


def read_findings(path: Path) -> tuple[Finding, ...]:
    remedy = "docs/formats.md describes findings.json."
    return read_json(path, FindingsFile, remedy=remedy, tidy=_fold_keywords).findings


def _fold_keywords(data: Any) -> None:
    """People who write this file by hand spell the device MPS, and give a date with no time or zone."""
    findings = data.get("findings") if isinstance(data, dict) else None
    for finding in findings if isinstance(findings, list) else ():
        for key in ("kind", "owner", "device"):
            if isinstance(finding, dict) and isinstance(finding.get(key), str):
                finding[key] = finding[key].strip().lower()
        if isinstance(finding, dict) and isinstance(finding.get("audited"), str):
            with suppress(ValueError):  # The decoder says what is wrong with it.
                audited = datetime.fromisoformat(finding["audited"].strip())
                finding["audited"] = audited if audited.tzinfo else audited.replace(tzinfo=UTC)


def read_run(folder: Path) -> Run:
    if not (folder / RUN).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {RUN}. {_REMEDY}")
    return read_json(folder / RUN, Run, remedy=_REMEDY)


def read_journal(folder: Path, *, is_released: bool = False) -> list[Measurement]:
    """Return the newest measurement of each job."""
    path = folder / JOURNAL
    by_key: dict[str | int, Measurement] = {}
    for number, stored in _journal_entries(path):
        try:
            measurement = msgspec.convert(stored, Measurement)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}, line {number} is damaged: {error}. {_REMEDY}") from None
        if is_released and not stored.get("values_checked"):
            measurement = _not_compared(measurement)
        by_key[measurement.key or number] = measurement
    return _with_call_ids(list(by_key.values()))


def _journal_entries(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and data. A torn last line is a write that was cut off."""
    lines = read_text(path, MAX_JSON_BYTES, errors="replace").rstrip().split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, parse_json(line)
        except (ValueError, RecursionError) as error:
            if number < len(lines):
                raise InputError(f"{path}, line {number} is damaged: {error}. {_REMEDY}") from None


def _not_compared(measurement: Measurement) -> Measurement:
    """The first two releases kept a flag beside the outcome, and could say `pass` without it."""
    if measurement.step not in ("probe", "replay") or measurement.code or measurement.timing:
        return measurement
    if not measurement.on_device or not measurement.ran_to_its_end:
        return measurement
    return measurement.with_faults(measurement.faults, Unknown(Reason.RANDOM_VALUES))


def _with_call_ids(measurements: list[Measurement]) -> list[Measurement]:
    """Add the call ids that journals of the first release lack, from each op's list of calls."""
    calls = {(m.op, index): call for m in measurements for index, call in enumerate(m.calls)}
    return [
        replace(m, case=replace(m.case, call_id=call.identity(m.op)))
        if m.case and not m.case.call_id.source and (call := calls.get((m.op, m.case.call)))
        else m
        for m in measurements
    ]


def read_sweep(folder: Path) -> Sweep:
    run = read_run(folder)
    if run.finished is None:
        raise InputError(f"The run in {folder} was interrupted. Finish it with --resume, or sweep again.")
    return Sweep(
        run, tuple(read_journal(folder, is_released=not run.written_by)), read_findings(folder / FINDINGS)
    )
