"""Change a model's nodes without changing what it computes."""
