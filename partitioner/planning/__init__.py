"""Decide which nodes go in which part."""
