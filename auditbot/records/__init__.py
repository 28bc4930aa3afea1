"""Typed, frozen records: what run folders, issues and messages hold."""
