"""Finds rewrites of library source that may be faster, and checks them on the real call."""
