"""Passes: changes to a model's nodes that keep what it computes."""
