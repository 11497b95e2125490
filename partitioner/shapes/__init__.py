"""Find the type of every tensor from the inputs and the ops, trusting no stored value_info."""
