"""float32 1-D and 2-D convolution on CPU."""
