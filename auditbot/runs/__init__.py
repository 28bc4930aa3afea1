"""Reads, merges, ranks and compares run folders. No torch and no network."""
