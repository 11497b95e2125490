"""What is to be verified: the source, the parts, and the names, sizes and values that they are held to."""
