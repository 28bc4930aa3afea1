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
    in_turn = sorted(findings, key=lambda finding: places.get(finding.id, len(places)))
    queries = {finding.id: _queries(finding, config.torch_repository) for finding in in_turn}
    openers = [query for row in queue if not row.searched for query in queries.get(row.id, [])[:1]]
    complete, failure = _search(client, [q for own in queries.values() for q in own], openers, known, config)

    for finding in in_turn:
        sent = [complete[query] for query in queries[finding.id] if query in complete]
        is_finished = len(sent) == len(queries[finding.id])
        if sent or is_finished:
            known.searched[finding.id] = is_finished
        if not queries[finding.id]:
            known.give_up([finding], "it has no name to search for")
        elif failure and not (is_finished and all(sent)):
            known.give_up([finding], "the search failed", failure)
        elif not is_finished:
            known.give_up([finding], "github.max_searches was reached")
        elif not all(sent):
            known.give_up([finding], "the search was incomplete")


def _search(
    client: Client, queries: list[str], openers: list[str], known: Known, config: GitHubConfig
) -> tuple[dict[str, bool], GitHubError | None]:
    """Return whether each query that was answered gave all its hits, and the last failure."""
    complete: dict[str, bool] = {}
    failure = None
    while len(complete) < config.max_searches:
        # Under a rate limit few searches get through, so each new finding gets its best one first.
        order = openers + queries if client.was_limited else queries
        if (query := next((query for query in order if query not in complete), None)) is None:
            break
        try:
            complete[query] = _run_search(client, query, known, config.torch_repository)
        except GitHubError as error:
            failure = error
            if error.status != 422:
                break
            complete[query] = False  # This query is at fault, and must not block the others in every run.
    return complete, failure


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
