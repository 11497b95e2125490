"""Run third-party optimisers, and keep a result only if it computes the same."""
