"""Looks for reports of torch's findings in its repository, which is too large to list."""

from collections.abc import Sequence

from auditbot.config.schema import GitHubConfig
from auditbot.github.client import Client, GitHubError
from auditbot.github.reading import listing, to_issue
from auditbot.records.findings import Finding
from auditbot.records.state import Row
from auditbot.runs.ordering import moment
from auditbot.triage.board import Known
from auditbot.triage.matching import search_terms

# The newest of a label's issues, which a search may not have indexed yet. Searches find the older.
_LABEL_PAGES = 15


def search_torch(
    client: Client, findings: Sequence[Finding], rows: Sequence[Row], known: Known, config: GitHubConfig
) -> None:
    """Add what is found to `known`. The findings whose rows have waited longest for a search go first."""
    for device, label in config.torch_labels.items():
        if of_device := [finding for finding in findings if finding.device == device]:
            try:
                known.add(listing(client, config.torch_repository, _LABEL_PAGES, labels=label))
            except GitHubError as error:
                known.give_up(of_device, f"{config.torch_repository} could not be listed", error)
    queue = sorted(rows, key=lambda row: (row.searched is not None, moment(row.searched)))
    places = {row.id: place for place, row in enumerate(queue)}
    _search(client, sorted(findings, key=lambda f: places.get(f.id, len(places))), known, config)


def _search(client: Client, findings: Sequence[Finding], known: Known, config: GitHubConfig) -> None:
    complete_by_query: dict[str, bool] = {}
    for place, finding in enumerate(findings):
        queries = _queries(finding, config.torch_repository)
        fresh = [query for query in queries if query not in complete_by_query]
        if len(complete_by_query) + len(fresh) > config.max_searches:
            known.give_up([finding], "github.max_searches was reached")
            continue
        try:
            for query in fresh:
                complete_by_query[query] = _run_search(client, query, known, config.torch_repository)
        except GitHubError as error:
            if error.status == 422:  # Its query is at fault, and must not block the next run's queue.
                known.searched.add(finding.id)
            known.give_up(findings[place:], "the search failed", error)
            return
        known.searched.add(finding.id)
        if not queries:
            known.give_up([finding], "it has no name to search for")
        elif not all(complete_by_query[query] for query in queries):
            known.give_up([finding], "the search was incomplete")


def _queries(finding: Finding, repository: str) -> list[str]:
    """One quoted term each: a bare OR escapes `repo:`, and `word:word` is read as a qualifier."""
    return [
        f'repo:{repository} is:{what} in:title,body "{term}" {finding.device}'
        for term in search_terms(finding)
        for what in ("issue", "pull-request")
    ]


def _run_search(client: Client, query: str, known: Known, repository: str) -> bool:
    """Add the hits, and return whether they are all that there are."""
    found = client.search(query)
    items = found.get("items")
    if not isinstance(items, list):
        return False
    hits = (to_issue(item, repository) for item in items)
    known.add(hit for hit in hits if hit.repository.lower() == repository.lower())
    return found.get("incomplete_results") is False and found.get("total_count") == len(items)
