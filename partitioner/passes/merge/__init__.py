"""Join a chain of parts into one model."""
