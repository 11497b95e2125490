"""From a failure to the part and the node that caused it."""
