"""Present a Result: as text, JSON, CSV and HTML."""
