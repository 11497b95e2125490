"""Run models: one module for each toolchain, and the runner that makes a run repeatable."""
