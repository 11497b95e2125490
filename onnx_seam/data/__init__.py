"""Samples to run a model on: generated from its graph, or read from the user's files."""
