"""Finds where a torch library breaks or crawls on a GPU, and keeps its issue tracker true about it.

PYTEST_DONT_REWRITE: without this word, pytest warns when a plugin's package was imported before it.
"""
