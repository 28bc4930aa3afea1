"""The stages of a sweep, and what its measurements amount to."""
