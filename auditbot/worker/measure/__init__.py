"""One case on one device: its errors, counts and times, and who is to blame."""
