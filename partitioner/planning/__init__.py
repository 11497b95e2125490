"""Planning: decide which nodes go in which part, and on which device."""
