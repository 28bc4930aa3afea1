"""What to call: the library's public ops, and valid calls of them as source text."""
