"""Each limit in docs/formats.md: what is within it is read, and what is past it is refused under a cap."""

import json
import subprocess
import sys

import pytest

from auditbot.config import load_config
from auditbot.github.issues import read_issues
from auditbot.records.base import MB
from auditbot.records.issues import Issue
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.triage.reports import passages_of
from tests.support.github import sweeps

# Far less memory than the largest file. macOS does not enforce that cap.
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)
from auditbot.cli import main
import json
from click.testing import CliRunner
results = [CliRunner().invoke(main, arguments, catch_exceptions=False) for arguments in json.load(sys.stdin)]
print(json.dumps([(result.exit_code, result.output) for result in results]))
"""


def recipe(expression):
    return json.dumps({"libraries": {"k": {"recipes": {"k.f": [expression]}}}})


COUNTS = {"aten_calls": 1, "launches": 10**400, "syncs": 0, "tiny": 0, "written_bytes": 0, "kernels": {}}
HUGE_COUNT = json.dumps({"op": "k.f", "step": "count", "outcome": "pass", "counts": COUNTS | {"lines": []}})
BRACKETS = "[" * 50_000
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))
# The file, its text or its size, and the message.
PAST_THE_LIMIT = {
    "config size": ("config.yaml", MB + 1, "over the limit of 1 MB"),
    "config nesting": ("config.yaml", "[" * 31 + "]" * 31, "nested more than 30 levels"),
    "config brackets": ("config.yaml", BRACKETS, "nested more than 30 levels"),
    "config aliases": ("config.yaml", ALIASES, "more than 100,000 values"),
    "recipe length": ("config.yaml", recipe(f"op({'1,' * 5000})"), "limit of 10,000 characters"),
    "recipe nesting": ("config.yaml", recipe(f"op({'-' * 50}1)"), "nested more than 50 levels"),
    "template size": ("mine/crash.md.j2", MB + 1, "over the limit of 1 MB"),
    "template brackets": ("mine/crash.md.j2", "{{ " + BRACKETS, "RecursionError"),
    "template recursion": ("mine/crash.md.j2", "{% include 'crash.md.j2' %}", "RecursionError"),
    "issues size": ("issues.json", 512 * MB + 1, "over the limit of 512 MB"),
    "issues brackets": ("issues.json", BRACKETS, "nested too deeply"),
    "findings size": ("findings.json", 512 * MB + 1, "over the limit of 512 MB"),
    "findings brackets": ("findings.json", BRACKETS, "nested too deeply"),
    "findings number": ("findings.json", json.dumps({"findings": [], "n": 2**64}), "more than 64 bits"),
    "run size": ("run/run.json", 512 * MB + 1, "over the limit of 512 MB"),
    "run brackets": ("run/run.json", BRACKETS, "nested too deeply"),
    "journal size": ("run/results.jsonl", 512 * MB + 1, "over the limit of 512 MB"),
    "journal number": ("run/results.jsonl", f"{HUGE_COUNT}\n{HUGE_COUNT}", "more than 64 bits"),
    "journal brackets": ("run/results.jsonl", '{"a":' + BRACKETS + "\n{}", "line 1 is damaged"),
}
if sys.platform == "linux":
    PAST_THE_LIMIT["memory"] = ("issues.json", 500 * MB, "does not fit in memory")


def arguments_with(directory, name, content):
    """Return a dry run whose files are all sound, but for one."""
    sweeps.save(sweeps.sweep(sweeps.bug("RandomShear")), directory / "run")
    (directory / "mine").mkdir()
    (directory / "config.yaml").write_text("filing: {templates: mine}" if "mine" in name else "")
    (directory / "issues.json").write_text("[]")
    with (directory / name).open("w") as file:
        file.truncate(content) if isinstance(content, int) else file.write(content)  # Sparse, so it is free.
    source = ("findings", "findings.json") if name == "findings.json" else ("run", "run")
    options = [("config", "config.yaml"), ("issues", "issues.json"), ("out", "out"), source]
    return [
        "triage",
        "--dry-run",
        "--repo=acme/vision",
        *(f"--{o}={directory / path}" for o, path in options),
    ]


def run_capped(commands):
    given = json.dumps(commands)
    done = subprocess.run([sys.executable, "-c", CAPPED], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    cases = PAST_THE_LIMIT.values()
    commands = [arguments_with(tmp_path_factory.mktemp("limit"), name, content) for name, content, _ in cases]
    return dict(zip(PAST_THE_LIMIT, run_capped(commands), strict=True))


@pytest.mark.parametrize("limit", PAST_THE_LIMIT)
def test_past_a_limit_the_refusal_names_the_file_and_the_cause(refusals, limit):
    (name, _, cause), (status, output) = PAST_THE_LIMIT[limit], refusals[limit]
    assert status == 2
    assert name in output
    assert cause in output


def test_what_is_just_within_a_limit_is_read(tmp_path):
    path = tmp_path / "config.yaml"
    expression = f"op({'-' * 48}1, {'1,' * 4970})"
    path.write_text(recipe(expression).ljust(MB))
    assert load_config(path).for_library("k").recipes == {"k.f": (expression,)}
    (tmp_path / "status.md.j2").write_text("x" * MB)
    assert len(Templates(str(tmp_path)).render("status")) == MB
    nested = "[" * 100 + "]" * 100
    path.write_text(f'[{{"number": 1, "title": "t", "more": {nested}}}]')
    assert len(read_issues(path, "acme/vision")) == 1
    path.write_text(f'{{"findings": [], "more": {nested}}}')
    assert folder.read_findings(path) == ()


def test_only_the_start_of_a_huge_issue_is_read():
    issue = Issue(repository="a/b", number=1, title="t".rjust(1024) + "u", body="b".rjust(65_536) + "c")
    assert [passage.text for passage in passages_of(issue)] == ["t", "b"]


def test_no_issue_text_makes_a_pattern_crawl(tmp_path):
    """Each body is 16 times what GitHub allows, so a quadratic pattern would run into the cap."""
    units = [" ", "\n", "`", "a", "a.", "aA", "a/", "1", "<!--", "<!-- auditbot:", "- [x] ", ".py ", "not "]
    issues = [
        {"number": number, "title": "RandomShear on MPS " + unit * 2000, "body": unit * (MB // len(unit))}
        for number, unit in enumerate(units, 1)
    ]
    ((status, output),) = run_capped([arguments_with(tmp_path, "issues.json", json.dumps(issues))])
    assert status == 0
    assert "acme/vision#" in output
