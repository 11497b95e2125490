"""One ONNX model: its types, its graph, slices of it, and its weights on disk."""
