"""Leads a sweep from the parent process: what runs when, and what the measurements amount to. No torch."""
