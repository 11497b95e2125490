"""Whole processes, timed and weighed side by side. Run them with `make bench`."""
