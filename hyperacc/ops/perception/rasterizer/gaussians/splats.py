"""A splat is a Gaussian on the screen: one row of [N, FIELDS], all zeros if the Gaussian is not drawn."""

#: The centre in pixels, the inverse covariance, opacity, depth, and the radius, which has no gradient.
X, Y, XX, XY, YY, OPACITY, DEPTH, RADIUS = range(8)
FIELDS = 8

TILE = 16
NEAR = 0.2


def tiles_in(pixels: int) -> int:
    return -(-pixels // TILE)
