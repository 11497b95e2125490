"""One ONNX model: its tensors, an index of its graph, edits, slices and Q/DQ analysis."""
