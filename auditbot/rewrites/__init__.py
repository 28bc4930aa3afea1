"""The rewrite patterns that the config names, and what a pattern is given."""
