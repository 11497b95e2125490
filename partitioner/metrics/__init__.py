"""How far one value is from another, and the limits that it is held to."""
