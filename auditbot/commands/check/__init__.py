"""`auditbot check`: a few ops, for the person who fixes them."""
