"""Pair a part's layers with the source's, and run them one at a time."""
