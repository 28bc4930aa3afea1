"""What the parent and a worker both need in order to work together. No torch."""
