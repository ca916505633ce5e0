"""`scaled_dot_product_attention` on CPU."""
