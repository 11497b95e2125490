"""Regression suites: `*.seam.toml` files, which pytest runs."""
