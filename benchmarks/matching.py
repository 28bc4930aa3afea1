"""How matching time grows with the number of issues: python benchmarks/matching.py

The corpus is the labelled sample, repeated. Every copy names the same ops, so the candidates of a
finding grow with the corpus, which is the worst case for the index.
"""

import argparse
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import msgspec

from auditbot.config import load_config
from auditbot.github.issues import read_issues
from auditbot.reading import read_json
from auditbot.records.findings import Finding, FindingsFile
from auditbot.records.issues import Issue
from auditbot.triage.matcher import Matcher

CONFIG = load_config()

SAMPLE = Path(__file__).parents[1] / "tests/data/dedupe"
FINDINGS = 50
SLACK = 1.5  # times linear growth; quadratic growth from 5,000 to 50,000 would be 10


def corpus(size: int) -> list[Issue]:
    copies = islice(cycle(read_issues(SAMPLE / "issues.json", None)), size)
    return [msgspec.structs.replace(issue, number=number) for number, issue in enumerate(copies, start=1)]


def cpu_seconds(issues: list[Issue], findings: list[Finding]) -> tuple[float, float]:
    """Return the time to index the issues, and the time to match the findings."""
    start = time.process_time()
    matcher = Matcher(issues, CONFIG, "kornia")
    indexed = time.process_time()
    for finding in findings:
        matcher.match(finding)
    return indexed - start, time.process_time() - indexed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=5_000)
    parser.add_argument("--large", type=int, default=50_000)
    sizes = parser.parse_args()
    sample = read_json(SAMPLE / "findings.json", FindingsFile, remedy="Restore it from git.")
    findings = list(islice(cycle(sample.findings), FINDINGS))
    totals = []
    print(f"{'issues':>8} {'index s':>8} {'match s':>8} {'total s':>8}")
    for size in (sizes.small, sizes.large):
        index_s, match_s = cpu_seconds(corpus(size), findings)
        totals.append(index_s + match_s)
        print(f"{size:8,} {index_s:8.2f} {match_s:8.2f} {totals[-1]:8.2f}")
    growth, ratio = sizes.large / sizes.small, totals[1] / totals[0]
    print(f"{growth:g} times the issues took {ratio:.1f} times as long; the limit is {growth * SLACK:g}.")
    return int(ratio > growth * SLACK)


if __name__ == "__main__":
    sys.exit(main())
