"""Read and write models without holding their weights in memory."""
