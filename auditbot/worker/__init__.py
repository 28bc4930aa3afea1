"""A worker: it runs cases and judges their values. It has torch, but no token and no network."""
