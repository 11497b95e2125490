"""Run models: the backends, and the runner that makes a run repeatable."""
