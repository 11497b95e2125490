"""What users call: partition, extract and inspect."""
