"""A stand-in for GitHub on loopback, and stories that are told against it."""
