"""`--steps`: run a model in a loop with its state. Nothing here is imported without that flag."""
