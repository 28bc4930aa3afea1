"""`auditbot check`: one op, for the person who fixes it."""
