"""What both commands share: flags, terminal output and exit statuses."""
