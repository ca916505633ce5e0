"""torch's own dropout masks on CPU."""
