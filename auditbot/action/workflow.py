"""What a step gets from the workflow, and what it gives back: inputs, outputs, annotations and a summary."""

from __future__ import annotations

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from auditbot.errors import InputError, did_you_mean

MODES = ("both", "sweep", "file", "review", "poll")
FAIL_ON = ("error", "any", "never")
DEVICES = ("auto", "mps", "cuda", "emulated-mps")
VERSION = r"\d+\.\d+\.\d+(rc\d+|\.post\d+|\.dev\d+)?"
_NUMBER = r"\d{1,6}(\.\d+)?"
_DURATION = f"({_NUMBER}h)? *({_NUMBER}m)? *({_NUMBER}s?)?"
_SOME_TIME = f"(?=.*[1-9]){_DURATION}"  # The lookahead refuses no time at all.
_PATTERNS, _ARGUMENTS = r"[\w\s.*?!\[\]-]+", r"[\w\s.,:=/*?()\[\]-]+"

_MAX_FAILURE_CHARACTERS = 4000
# GitHub drops a step's summary that is over 1 MiB. A failure may have to follow it.
MAX_SUMMARY_BYTES = 2**20 - 8 * _MAX_FAILURE_CHARACTERS
MAX_ANNOTATIONS = 10  # GitHub shows no more of one level, for the whole Action.


@dataclass(frozen=True)
class Inputs:
    """One that was left out is empty. The token is not among them: only filing and polling get it."""

    mode: str
    device: str
    torch: str
    baseline_torch: str
    kornia: str  # "latest", a version, or the absolute path of a checkout
    select: list[str]
    replay: list[str]  # arguments for pytest
    budget: str
    shard: str
    config: str  # absolute
    repository: str
    dry_run: bool
    artifact: str
    fail_on: str
    bisect_budget: str

    @property
    def has_checkout(self) -> bool:
        return Path(self.kornia).is_absolute()

    @property
    def bisect_seconds(self) -> float:
        amounts = re.findall(r"([\d.]+)([hm]?)", self.bisect_budget.lower())
        return sum(float(amount) * {"h": 3600, "m": 60, "": 1}[unit] for amount, unit in amounts)

    @property
    def upload_name(self) -> str:
        if self.mode == "file":
            return f"{self.artifact}-plan"
        if self.mode == "review":
            return f"{self.artifact}-review"
        return f"{self.artifact}-run-{(self.shard or '1/1').replace('/', '-of-')}"

    @property
    def download_pattern(self) -> str:
        return f"{self.artifact}-run-*"


NAMES = (*(field.name.replace("_", "-") for field in fields(Inputs)), "token")


def is_nightly(torch: str) -> bool:
    return torch == "nightly" or ".dev" in torch


def read_inputs(environment: Mapping[str, str]) -> Inputs:
    given = _Given(environment)
    given.check_names()
    config = given.config()
    mode = given.one_of("mode", MODES, default="both")
    replay = given.matching("replay", _ARGUMENTS, "Write one unquoted argument a line, like tests/filters.")
    inputs = Inputs(
        mode=mode,
        device=given.device(config),
        torch=given.torch("torch") or "stable",
        baseline_torch=given.torch("baseline-torch"),
        kornia=given.kornia(mode),
        select=given.matching("select", _PATTERNS, "Write one pattern a line, like *Shear*.").split(),
        replay=[line.strip() for line in replay.splitlines() if line.strip()],
        budget=given.matching("budget", _SOME_TIME, "Write it like 90s, 30m or 1h30m."),
        shard=given.shard(),
        config=config,
        repository=given.matching("repository", r"[A-Za-z0-9][\w-]*/[\w.-]+", "Write it as OWNER/NAME."),
        # Empty is no default here: it is what a mistyped expression gives, and it must not file.
        dry_run=given.one_of("dry-run", ("true", "false")) == "true",
        artifact=given.matching("artifact", r"\w[\w.-]{0,99}", "Use letters, digits, - and _.") or "auditbot",
        fail_on=given.one_of("fail-on", FAIL_ON, default="error"),
        bisect_budget=given.matching("bisect-budget", _DURATION, "Write it like 20m, or 0.") or "20m",
    )
    given.check_together(inputs)
    if mode == "review":
        given.check_review()
    if given.mistakes:
        raise InputError("\n".join(given.mistakes))
    return inputs


class _Given:
    """Collects every mistake, since each try at a workflow costs a commit."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._workspace = Path(environment.get("GITHUB_WORKSPACE", ""))
        self.mistakes: list[str] = []

    def text(self, name: str) -> str:
        return self._environment.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()

    def refuse(self, name: str, remedy: str) -> None:
        self.mistakes.append(f"The input {name} cannot be {self.text(name)!r:.100}. {remedy}")

    def check_names(self) -> None:
        """A runner only warns of an unknown name, so `dry_run: true` would file."""
        try:
            names = list(json.loads(self._environment.get("ALL_INPUTS", "")))
        except (ValueError, TypeError):
            return
        for name in names:
            if name.lower() not in NAMES:
                hint = did_you_mean(name, NAMES) or f" The inputs are {', '.join(NAMES)}."
                self.mistakes.append(f"There is no input {name!r:.100}.{hint}")

    def one_of(self, name: str, choices: Sequence[str], default: str = "") -> str:
        value = self.text(name).lower() or default
        if value not in choices:
            self.refuse(name, f"Use one of {', '.join(choices)}.{did_you_mean(value, choices)}")
        return value

    def matching(self, name: str, pattern: str, remedy: str) -> str:
        value = self.text(name)
        if value and not re.fullmatch(pattern, value, re.ASCII | re.IGNORECASE):
            self.refuse(name, remedy)
        return value

    def config(self) -> str:
        if not self.text("config"):
            return ""
        path = self._workspace / self.text("config")
        if not os.path.isfile(path):  # noqa: PTH113 - a Path raises if the name is too long
            self.refuse("config", "There is no such file in the workspace. Check out your repository first.")
            return ""
        return str(path.absolute())

    def device(self, config: str) -> str:
        value = self.text("device")
        # A config can add devices, and this Python cannot parse it yet.
        is_own = config and re.search(rf"\b{re.escape(value)}\W?:", Path(config).read_text(errors="replace"))
        return value if not value or is_own else self.one_of("device", DEVICES)

    def torch(self, name: str) -> str:
        hint = did_you_mean(self.text(name), ("stable", "nightly"))
        remedy = f"Use stable, nightly, or a whole version like 2.13.0.{hint}"
        return self.matching(name, f"stable|nightly|{VERSION}", remedy).lower()

    def kornia(self, mode: str) -> str:
        value = self.text("kornia") or "latest"
        remedy = "Use latest, a whole version like 0.9.2, or the folder of a checkout."
        if mode == "review":  # A release has no change to review, so the default is the workspace itself.
            value = "" if value.lower() == "latest" else value
            remedy = "A review needs a checkout. Run actions/checkout first, and give its path if it has one."
        elif re.fullmatch(f"latest|{VERSION}", value.lower(), re.ASCII):
            return value.lower()
        path = self._workspace / value
        if not any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py")):  # noqa: PTH113
            self.refuse("kornia", remedy)
        return str(path.absolute())

    def shard(self) -> str:
        found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", self.text("shard"), re.ASCII)
        if self.text("shard") and not (found and 1 <= int(found[1]) <= int(found[2])):
            self.refuse("shard", "Write I/N with I from 1 to N, like 1/2.")
        return self.text("shard")

    def check_together(self, inputs: Inputs) -> None:
        will_file = inputs.mode in ("both", "file") and self.text("dry-run").lower() == "false"
        if will_file and not self.text("token"):
            self.refuse("token", "Check the name of its secret, or set dry-run to true.")
        if inputs.mode == "poll" and not self.text("token"):
            self.refuse("token", "Check the name of its secret. It reads the tracker.")
        if (will_file or inputs.mode == "poll") and not inputs.repository:  # A mistyped expression is empty.
            self.refuse("repository", "Write it as OWNER/NAME, or leave it out to file in this repository.")
        if inputs.replay and inputs.mode != "file" and not inputs.has_checkout:
            self.refuse("replay", "A release has no tests. Set the input kornia to the folder of a checkout.")
        for name in ("torch", "baseline-torch"):
            if inputs.device == "cuda" and is_nightly(self.text(name).lower()):
                self.refuse(name, "The nightly that the Action installs has no CUDA. Use a release.")

    def check_review(self) -> None:
        if not is_hosted(self._environment):
            self.mistakes.append(
                "A review runs a pull request's code, which could stay on a self-hosted runner. "
                "Use one that GitHub hosts, such as `runs-on: ubuntu-24.04`."
            )
        event = self._environment.get("GITHUB_EVENT_NAME")
        if event in ("pull_request_target", "workflow_run"):
            self.mistakes.append(
                f"On {event}, a pull request's code could reach secrets and the default branch's cache. "
                "Start the review on pull_request."
            )
        for name in ("baseline-torch", "select", "replay", "shard"):
            if self.text(name):
                self.refuse(name, "It is for a sweep. Leave it out of a review.")


class Workspace:
    """The folder that the steps of one job share."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.run = root / "run"
        self.downloads = root / "downloads"
        self.inputs = Inputs(**json.loads((root / "inputs.json").read_text(encoding="utf-8")))
        self.config = Path(self.inputs.config) if self.inputs.config else None


def check() -> Workspace:
    """The first step: refuse a mistyped input before anything is installed, and make the workspace."""
    inputs = read_inputs(os.environ)
    root = Path(tempfile.mkdtemp(prefix="auditbot-", dir=path_in("RUNNER_TEMP")))
    (root / "inputs.json").write_text(json.dumps(asdict(inputs)), encoding="utf-8")
    work = Workspace(root)
    work.run.mkdir()
    set_outputs(
        {
            "work": work.root,
            "run-folder": "" if inputs.mode == "poll" else work.run,
            "downloads": work.downloads,
            "download-pattern": inputs.download_pattern,
            "upload-name": inputs.upload_name,
            "mode": inputs.mode,
            # A hosted runner is new each time, so GitHub's cache has to bring that folder.
            "cached": memory() if is_hosted(os.environ) and inputs.mode in ("sweep", "both") else "",
            "cache-name": f"{inputs.upload_name}-on-{inputs.device}",
        }
    )
    return work


def memory() -> Path:
    """Return the folder in which a sweep leaves what the next one needs."""
    return Path(os.environ.get("RUNNER_TOOL_CACHE") or path_in("RUNNER_TEMP"), "auditbot")


def is_hosted(environment: Mapping[str, str]) -> bool:
    return environment.get("RUNNER_ENVIRONMENT") == "github-hosted"


def path_in(variable: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"{variable} is not set. Outside a workflow, use the auditbot command instead.")
    return Path(os.environ[variable])


def set_outputs(outputs: Mapping[str, object]) -> None:
    end = uuid.uuid4().hex  # No value can guess it, and so none can set another output.
    _append("GITHUB_OUTPUT", "".join(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items()))


def add_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n\n")


def report_failure(title: str, reason: str) -> None:
    annotate("error", reason, title=title)
    if os.environ.get("GITHUB_STEP_SUMMARY"):
        # Indented, it is code whatever it holds.
        add_summary(f"## {title}\n\n" + "\n".join(f"    {line}" for line in _plain(reason).split("\n")))


def warn(text: str) -> None:
    """Mark the run, which would otherwise look like any other green one."""
    annotate("warning", text, title="The audit was degraded")


def annotate(level: str, text: str, **properties: str) -> None:
    """Print one workflow command, whatever the text and the properties hold."""
    named = ",".join(f"{name}={_escaped(value, '[%:,]')}" for name, value in properties.items())
    print(f"::{level} {named}::{_escaped(text, '%')}", flush=True)


@contextmanager
def commands_stopped() -> Iterator[None]:
    """Make the runner take all that is printed meanwhile as text."""
    resume = uuid.uuid4().hex
    print(f"::stop-commands::{resume}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{resume}::", flush=True)  # The last line may have had no end.


def _escaped(text: str, special: str) -> str:
    return re.sub(f"{special}|\n", lambda found: f"%{ord(found[0]):02X}", _plain(text))


def _plain(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text[:_MAX_FAILURE_CHARACTERS])


def _append(variable: str, text: str) -> None:
    with path_in(variable).open("a", encoding="utf-8") as file:
        file.write(text)
