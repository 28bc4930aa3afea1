"""Findings and plans as text and HTML, from `templates/`."""
