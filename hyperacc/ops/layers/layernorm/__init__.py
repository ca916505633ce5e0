"""float32 LayerNorm on CPU."""
