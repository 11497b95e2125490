"""Run samples through the source and the parts, here, in other processes or on a board."""
