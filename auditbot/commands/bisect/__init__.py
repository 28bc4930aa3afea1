"""`auditbot bisect`: the first commit, torch release or nightly at which a finding appears or goes."""
