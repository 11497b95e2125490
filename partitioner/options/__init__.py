"""Every option, declared once. Nothing here imports onnx or NumPy, so that `--help` is quick."""
