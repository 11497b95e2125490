"""Infer each tensor's type, trusting no stored value_info, and the sizes and compute that follow."""
