"""Graphs on an NVIDIA GPU, with CuPy's arrays and cuDNN's pooling. `probe` is the way in."""
