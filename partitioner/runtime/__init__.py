"""Run models: backends, and the inputs to give them."""
