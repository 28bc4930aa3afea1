"""Two runs, before and after. No torch, no network, no clock."""
