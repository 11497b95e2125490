"""Lowering float32 nodes to the precision that a plan gives each: calibration, weights, and the QDQ form."""
