"""From another framework's graph to a readable network. The ONNX and PyTorch importers share it."""
