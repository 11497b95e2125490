"""What users call: partition, extract, merge and inspect."""
