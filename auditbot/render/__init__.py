"""Records → text. Nothing here imports torch, or uses the network or the clock."""
