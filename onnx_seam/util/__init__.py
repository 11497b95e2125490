"""Errors, messages, options, and files written whole. Nothing here imports onnx or NumPy."""
