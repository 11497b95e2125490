"""Decide whether two runs agree: metrics, tolerances and `evaluate()`."""
