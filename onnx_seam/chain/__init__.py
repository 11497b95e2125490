"""A chain of parts: its manifest, and building, writing, loading and running it."""
