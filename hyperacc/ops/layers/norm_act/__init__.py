"""A norm with the residual sum and the activation after it, and a squeeze-and-excite scale, on CPU."""
