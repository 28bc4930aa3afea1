"""Typed, frozen records, and the files that hold them. Nothing here imports torch."""
