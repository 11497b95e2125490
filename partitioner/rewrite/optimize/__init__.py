"""Tidy models with other projects' optimisers, and keep a result only if it proves itself."""
