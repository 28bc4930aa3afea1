"""`auditbot doctor`: checks a machine before it sweeps. It writes nothing, here or on GitHub."""
