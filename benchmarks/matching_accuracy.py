"""How well real findings are matched: python benchmarks/matching_accuracy.py KORNIA_GIT_DIRECTORY

The findings come from sweeps of kornia. The haystack is every pull request in kornia's history up to a
fixed commit, with its commit message as its text, and the real issues of tests/data/dedupe.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

from auditbot.config import load_config
from auditbot.github.issues import read_issues
from auditbot.records.issues import Issue, Match
from auditbot.runs.folder import read_findings
from auditbot.triage.matching import Matcher

DATA = Path(__file__).parents[1] / "tests/data"
LAST_COMMIT = "b4f5a78a1"  # The labels know of no later one.
PULL_REQUEST = re.compile(r"Merge pull request #(\d+) .*|(.*) \(#(\d+)\)")
OUTCOMES = ("exact", "possible", "wrong link", "called new")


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


def held_out(ids: list[str]) -> set[str]:
    """Return a third of the findings. One that two releases share falls on one side."""
    causes = sorted({name.partition("@")[0] for name in ids})
    drawn = random.Random(0).sample(causes, len(causes) // 3)
    return {name for name in ids if name.partition("@")[0] in drawn}


def outcome(match: Match, duplicates: list[str]) -> str:
    if match.kind == "duplicate":
        return "exact" if all(issue.reference in duplicates for issue in match.issues) else "wrong link"
    if match.kind == "new":
        return "called new" if duplicates else "exact"
    return "possible"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("git_directory", type=Path)
    parser.add_argument("--part", choices=["all", "tuning", "held-out"], default="all")
    arguments = parser.parse_args()
    issues = haystack(arguments.git_directory)
    findings = read_findings(DATA / "dedupe-swept/findings.json")
    expected = json.loads((DATA / "dedupe-swept/expected.json").read_text(encoding="utf-8"))
    if arguments.part != "all":
        third = held_out([finding.id for finding in findings])
        findings = tuple(each for each in findings if (each.id in third) == (arguments.part == "held-out"))
    start = time.process_time()
    matcher = Matcher(issues, load_config(), "kornia")
    counts: Counter[str] = Counter()
    for finding in findings:
        match = matcher.match(finding)
        duplicates = expected[finding.id]["duplicate_of"]
        counts[result := outcome(match, duplicates)] += 1
        if result != "exact":
            given = [issue.number for issue in match.issues]
            print(f"{result}: {finding.kind} at {finding.location}, {duplicates} but {given}: {match.reason}")
    seconds = time.process_time() - start
    print(
        f"{len(findings)} findings against {len(issues):,} issues and pull requests, in {seconds:.1f} CPU s"
    )
    print(", ".join(f"{name}: {counts[name]}" for name in OUTCOMES))


if __name__ == "__main__":
    main()
