"""What a verification found, as plain records."""
