"""float32 2-D convolution on CPU."""
