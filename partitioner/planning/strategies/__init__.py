"""Each strategy maps a Graph to a Plan, and reads and writes no file."""
