"""Reads the Action's inputs, and refuses a mistyped one by name before anything is installed."""

from __future__ import annotations

import json
import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from auditbot.errors import InputError, did_you_mean

MODES = ("both", "sweep", "file", "review", "poll")
FAIL_ON = ("error", "any", "never")
DEVICES = ("auto", "mps", "cuda", "emulated-mps")
VERSION = r"\d+\.\d+\.\d+(rc\d+|\.post\d+|\.dev\d+)?"
_NUMBER = r"\d{1,6}(\.\d+)?"
_DURATION = f"({_NUMBER}h)? *({_NUMBER}m)? *({_NUMBER}s?)?"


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

    @property
    def index_key(self) -> str:
        """Return how the keys of this review's indexes start, in the Actions cache."""
        return f"{self.artifact}-index-{self.device or 'default'}-"


NAMES = (*(field.name.replace("_", "-") for field in fields(Inputs)), "token")


def is_nightly(torch: str) -> bool:
    return torch == "nightly" or ".dev" in torch


def read_inputs(environment: Mapping[str, str]) -> Inputs:
    given = _Given(environment)
    given.check_names()
    config = given.config()
    mode = given.one_of("mode", MODES, default="both")
    inputs = Inputs(
        mode=mode,
        device=given.device(config),
        torch=given.torch("torch") or "stable",
        baseline_torch=given.torch("baseline-torch"),
        kornia=given.checkout() if mode == "review" else given.kornia(),
        select=given.matching(
            "select", r"[\w\s.*?!\[\]-]+", "Write one pattern a line, like *Shear*."
        ).split(),
        replay=given.replay(),
        budget=given.budget(),
        shard=given.shard(),
        config=config,
        repository=given.matching("repository", r"[A-Za-z0-9][\w-]*/[\w.-]+", "Write it as OWNER/NAME."),
        # Empty is no default here: it is what a mistyped expression gives, and it must not file.
        dry_run=given.one_of("dry-run", ("true", "false")) == "true",
        artifact=given.matching("artifact", r"\w[\w.-]{0,99}", "Use letters, digits, - and _.") or "auditbot",
        fail_on=given.one_of("fail-on", FAIL_ON, default="error"),
        bisect_budget=given.matching("bisect-budget", _DURATION, "Write it like 20m, or 0 for none.")
        or "20m",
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

    def kornia(self) -> str:
        value = self.text("kornia") or "latest"
        if re.fullmatch(f"latest|{VERSION}", value.lower(), re.ASCII):
            return value.lower()
        return self._project(value, "Use latest, a whole version like 0.9.2, or the folder of a checkout.")

    def checkout(self) -> str:
        """A release has no change to review, so there the default is the workspace itself."""
        value = "" if self.text("kornia").lower() == "latest" else self.text("kornia")
        remedy = "A review needs a checkout. Run actions/checkout first, and give its path if it has one."
        return self._project(value, remedy)

    def _project(self, folder: str, remedy: str) -> str:
        path = self._workspace / folder
        if not any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py")):  # noqa: PTH113
            self.refuse("kornia", remedy)
        return str(path.absolute())

    def replay(self) -> list[str]:
        remedy = "Write one argument for pytest a line, without quotes, like tests/filters."
        lines = self.matching("replay", r"[\w\s.,:=/*?()\[\]-]+", remedy).splitlines()
        return [line.strip() for line in lines if line.strip()]

    def budget(self) -> str:
        # The lookahead asks for more than no time at all.
        return self.matching("budget", f"(?=.*[1-9]){_DURATION}", "Write it like 90s, 30m or 1h30m.")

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
        if (will_file or inputs.mode == "poll") and not self.text(
            "repository"
        ):  # A mistyped expression is empty.
            self.refuse("repository", "Write it as OWNER/NAME, or leave it out to file in this repository.")
        if inputs.replay and inputs.mode != "file" and not inputs.has_checkout:
            self.refuse("replay", "A release has no tests. Set the input kornia to the folder of a checkout.")
        for name in ("torch", "baseline-torch"):
            if inputs.device == "cuda" and is_nightly(self.text(name).lower()):
                self.refuse(name, "The nightly that the Action installs has no CUDA. Use a release.")

    def check_review(self) -> None:
        if self._environment.get("RUNNER_ENVIRONMENT") != "github-hosted":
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
