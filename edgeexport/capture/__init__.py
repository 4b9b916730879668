"""PyTorch or ONNX in, one static ONNX graph out. `load.open_source` and `load.capture` are the way in."""
