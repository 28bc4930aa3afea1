"""Spawned processes that run cases, and the parent's watch over them. Only `child` imports torch."""
