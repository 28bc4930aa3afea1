"""How well findings are matched: python benchmarks/matching_accuracy.py KORNIA_GIT_DIRECTORY

It prints a table for the labelled sets in tests/data. The findings of `dedupe-swept` come from sweeps of
kornia. Its haystack is every pull request in kornia's history up to a fixed commit, with its commit
message as its text, and the real issues of `dedupe`. Each other set has its own issues.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path

from auditbot.config import load_config
from auditbot.github.issues import read_issues
from auditbot.records.issues import Issue, Match
from auditbot.runs.folder import read_findings
from auditbot.triage.matcher import Matcher

DATA = Path(__file__).parents[1] / "tests/data"
LAST_COMMIT = "b4f5a78a1"  # The labels know of no later one.
PULL_REQUEST = re.compile(r"Merge pull request #(\d+) .*|(.*) \(#(\d+)\)")
WITH_OWN_ISSUES = ("dedupe", "dedupe-second", "dedupe-terse", "dedupe-prose")
OUTCOMES = ("linked", "held", "missed", "new", "held in vain", "wrong link")


def merged_pull_requests(git_directory: Path) -> list[Issue]:
    command = ["git", "-C", str(git_directory), "log", "-z", "--format=%cI%n%s%n%b", LAST_COMMIT]
    log = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if log.returncode:
        sys.exit(f"{git_directory} is no clone of kornia with commit {LAST_COMMIT}: {log.stderr.strip()}")
    pulls = []
    for commit in filter(None, log.stdout.split("\0")):
        date, subject, body = commit.split("\n", 2)
        if found := PULL_REQUEST.fullmatch(subject):
            # A merge commit has the pull request's title as its body.
            title, _, body = body.partition("\n") if found[1] else (found[2], "", body)
            pulls.append(
                Issue(
                    repository="kornia/kornia",
                    number=int(found[1] or found[3]),
                    title=title,
                    body=body,
                    state="closed",
                    closed_at=datetime.fromisoformat(date),
                    is_pull_request=True,
                    merged=True,
                )
            )
    return pulls


def haystack(git_directory: Path) -> list[Issue]:
    issues = [*merged_pull_requests(git_directory), *read_issues(DATA / "dedupe/issues.json", None)]
    return list({issue.reference: issue for issue in issues}.values())


def outcome(match: Match, duplicates: list[str]) -> str:
    if match.kind == "duplicate":
        return "linked" if all(issue.reference in duplicates for issue in match.issues) else "wrong link"
    if match.kind == "new":
        return "missed" if duplicates else "new"
    return "held" if duplicates else "held in vain"


def measure(name: str, issues: list[Issue], *, verbose: bool) -> str:
    """Return a set's row of the table."""
    findings = read_findings(DATA / name / "findings.json")
    expected = json.loads((DATA / name / "expected.json").read_text(encoding="utf-8"))
    matcher = Matcher(issues, load_config(), "kornia")
    counts: Counter[str] = Counter()
    for finding in findings:
        match, duplicates = matcher.match(finding), expected[finding.id]["duplicate_of"]
        counts[result := outcome(match, duplicates)] += 1
        if verbose and result not in ("linked", "new"):
            given = [issue.number for issue in match.issues]
            print(f"{result}: {finding.kind} at {finding.location}, {duplicates} but {given}: {match.reason}")
    always_new = sum(not expected[finding.id]["duplicate_of"] for finding in findings)
    cells = (
        len(findings),
        *(counts[each] for each in OUTCOMES),
        counts["linked"] + counts["new"],
        always_new,
    )
    return f"| `{name}` | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("git_directory", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each answer that is not exact")
    arguments = parser.parse_args()
    sets = {name: read_issues(DATA / name / "issues.json", None) for name in WITH_OWN_ISSUES}
    sets["dedupe-swept"] = haystack(arguments.git_directory)
    rows = [measure(name, issues, verbose=arguments.verbose) for name, issues in sets.items()]
    print(f"| set | findings | {' | '.join(OUTCOMES)} | exact | always new |", *rows, sep="\n")


if __name__ == "__main__":
    main()
