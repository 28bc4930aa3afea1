"""Proposes rewrites of library source, and checks them on the real call."""
