"""Matrix products on CPU."""
