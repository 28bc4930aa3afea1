"""Whether a person has already reported a finding.

The rules use no model, network or clock. `reports.py` reads an issue, in the words of `symptoms.py`,
and `names.py` finds the op in it. `claims.py` asks whether it claims the finding's symptom of that op,
`objections.py` what speaks against that, and `matcher.py` picks the answer.
"""

from auditbot.triage.matching.matcher import Matcher, search_terms

__all__ = ["Matcher", "search_terms"]
