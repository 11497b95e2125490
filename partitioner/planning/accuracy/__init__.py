"""Run a plan on its real devices, and move nodes to the CPU until the outputs meet a limit."""
