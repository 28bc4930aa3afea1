"""Starts and supervises the processes that run cases, and journals what they answer."""
