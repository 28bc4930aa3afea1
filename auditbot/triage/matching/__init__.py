"""Whether a person has already reported a finding."""

from auditbot.triage.matching.matcher import Matcher, search_terms

__all__ = ["Matcher", "search_terms"]
