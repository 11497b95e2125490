"""Find and read the user's sample files."""
