"""Random small networks, with `convert`, ONNX Runtime and the emulator run against each other."""
