"""Messages, text as people type it, and files written whole. Nothing here imports onnx or NumPy."""
