"""The run folder, where the measuring half and the triage half meet."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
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
_PARTS_OF_A_RUN = (JOURNAL, FINDINGS, PLAN, RECORDING, COMPARISON, REPORT, RUN)
_NAME_OF_A_FIX = re.compile(r"test_[0-9a-f]{16}\.py|[0-9a-f]{16}\.patch")

_REMEDY = "Use a folder that auditbot wrote, or sweep again."


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def prepare(folder: Path) -> None:
    """Make the folder, and prove that it can be written before any work starts."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def prepare_in_a_checkout(folder: Path) -> None:
    """Like `prepare`, but git does not see a folder that is new."""
    is_new = not os.path.exists(folder)  # noqa: PTH110 - Path.exists raises for a name that is too long.
    prepare(folder)
    if is_new:
        write_text(folder / ".gitignore", "*\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second sweep out of a folder. The lock ends with this process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another sweep is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


def set_aside(folder: Path) -> None:
    """Move the run in a folder to `previous/`, in place of the run that was there."""
    if not (folder / RUN).exists() and not (folder / JOURNAL).exists():
        return
    previous = folder / PREVIOUS
    with writing_to(previous):
        previous.mkdir(exist_ok=True)
        _move_own(folder / DRAFTS, previous / DRAFTS, own_drafts)
        _move_own(folder / FIXES, previous / FIXES, _own_fixes)
        for name in _PARTS_OF_A_RUN:
            older = previous / name
            if older.is_dir() and not older.is_symlink():
                shutil.rmtree(older)
            older.unlink(missing_ok=True)
            if (folder / name).exists():
                (folder / name).rename(older)


def _move_own(source: Path, target: Path, own_files: Callable[[Path], list[Path]]) -> None:
    for path in own_files(target):
        path.unlink()
    for path in own_files(source):
        if target.is_symlink():
            target.unlink()
        target.mkdir(exist_ok=True)
        path.rename(target / path.name)
    with suppress(OSError):  # It stays if it holds a person's files.
        source.rmdir()


def draft_signature(name: str) -> str:
    """Return the comment that marks a draft as ours. It holds the file's name, so a copy is left alone."""
    return f"<!-- auditbot draft {name} -->"


def own_drafts(drafts: Path) -> list[Path]:
    files = [] if drafts.is_symlink() else [path for path in drafts.glob("*.md") if path.is_file()]
    return [path for path in files if draft_signature(path.name).encode() in path.read_bytes()]


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a killed process leaves the old one whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing_to(path.parent):
        partial.unlink(missing_ok=True)  # It could be a link to somewhere else.
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)


def write_json(path: Path, record: Record) -> None:
    write_text(path, msgspec.json.format(to_json(record)).decode() + "\n")


def write_findings(folder: Path, findings: Iterable[Finding]) -> None:
    write_json(folder / FINDINGS, FindingsFile(findings=tuple(findings)))


def write_fixes(folder: Path, findings: Iterable[Finding]) -> None:
    """Write each finding's test and its best patch, in the place of earlier ones. Other files stay."""
    texts = {}
    for finding in findings:
        if evidence := finding.evidence:
            if evidence.test:
                texts[f"test_{finding.id}.py"] = evidence.test.source
            if fix := next((fix for fix in evidence.fixes if fix.on_a_copy), None):
                texts[f"{finding.id}.patch"] = f"{fix.rewrite.diff}\n"
    with writing_to(folder / FIXES):
        for path in _own_fixes(folder / FIXES):
            path.unlink()
        if (folder / FIXES).is_symlink():
            (folder / FIXES).unlink()
        for name in filter(_NAME_OF_A_FIX.fullmatch, texts):
            (folder / FIXES).mkdir(exist_ok=True)
            write_text(folder / FIXES / name, texts[name])


def _own_fixes(fixes: Path) -> list[Path]:
    files = [] if fixes.is_symlink() else fixes.glob("*")
    return [path for path in files if _NAME_OF_A_FIX.fullmatch(path.name) and not path.is_dir()]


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
    """Return the newest measurement of each job. A torn last line is a write that was cut off."""
    path = folder / JOURNAL
    lines = read_text(path, MAX_JSON_BYTES, errors="replace").rstrip().split("\n")
    by_key: dict[str | int, Measurement] = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                stored = parse_json(line)
                measurement = msgspec.convert(stored, Measurement)
                if is_released and not stored.get("values_checked"):
                    measurement = _not_compared(measurement)
                by_key[measurement.key or number] = measurement
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            if number < len(lines):
                raise InputError(f"{path}, line {number} is damaged: {error}. {_REMEDY}") from None
    return _with_call_ids(list(by_key.values()))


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
