"""float32 GroupNorm on CPU."""
