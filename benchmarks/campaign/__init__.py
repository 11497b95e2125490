"""Plant faults in converted parts, and count the verdicts that are wrong."""
