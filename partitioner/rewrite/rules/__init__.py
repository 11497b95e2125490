"""Equivalent ways to compute the same thing. A rule knows nothing of devices."""
