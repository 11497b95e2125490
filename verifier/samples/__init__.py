"""Choose the samples, and run the source on them."""
