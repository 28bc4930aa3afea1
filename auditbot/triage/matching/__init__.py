"""Whether a person has already reported a finding."""

from auditbot.triage.matching.matcher import Matcher
from auditbot.triage.matching.searches import search_terms

__all__ = ["Matcher", "search_terms"]
