"""From what was run and what was changed to a verdict and its warnings."""
