"""Decoder and streaming loops: which outputs are state, and what each input holds at each step."""
