"""From what was run and what was changed to a verdict, its warnings and advice."""
