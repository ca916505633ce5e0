"""float32 GELU of the erf form on CPU."""
