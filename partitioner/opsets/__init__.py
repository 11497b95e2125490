"""Conversion between opsets. It comes before planning, which asks whether a node can be lowered."""
