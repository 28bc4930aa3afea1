"""A run → `report.html`. Nothing here imports torch, or uses the network or the clock."""
