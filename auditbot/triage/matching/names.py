"""The names by which people know a finding."""

from auditbot.records.findings import Finding


def search_terms(finding: Finding) -> tuple[str, ...]:
    """Return the spellings worth one search each in the torch repository, best first."""
    if finding.owner != "torch" or not finding.aten_op:
        return ()
    return (finding.aten_op.removeprefix("aten::").partition(".")[0].strip("_"),)
