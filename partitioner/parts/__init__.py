"""A chain of parts: build it, write it, load it and step along it."""
