"""One case on one device: errors, values, counts and times. This runs inside a worker."""
