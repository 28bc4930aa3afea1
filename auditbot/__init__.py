"""Finds where a torch library breaks or crawls on a GPU, and keeps its issue tracker true about it."""
