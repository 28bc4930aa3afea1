"""The parent: it decides what runs when, supervises workers and makes findings. No torch, no token."""
