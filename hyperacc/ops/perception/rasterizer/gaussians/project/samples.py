"""Sample calls of the projection."""

import torch

from hyperacc.ops.core.samples import Maker, Sample
from hyperacc.ops.perception.rasterizer.gaussians.scene import Camera


def _call(make: Maker, count: int, given: bool, antialias: bool) -> tuple[object, ...]:
    """Some of the Gaussians are behind the camera or beside the screen."""
    view = torch.tensor([[0.8, 0, 0.6, 0.1], [0.36, 0.8, -0.48, -0.2], [-0.48, 0.6, 0.64, 2], [0, 0, 0, 1]])
    camera = Camera.pinhole(view, 40, 24, (30.0, 26.0))
    shapes: tuple[object, ...] = make.uniform(0.02, 0.3, count, 3), make.uniform(-0.7, 0.7, count, 4), None
    if given:
        noise = make.uniform(-0.01, 0.01, count, 6, grad=False)
        shapes = None, None, (noise + noise.new_tensor([0.04, 0, 0, 0.04, 0, 0.04])).requires_grad_()
    matrices = (matrix.to(make.device, make.dtype) for matrix in (camera.view, camera.projection))
    lens = camera.width, camera.height, camera.tan_x, camera.tan_y, antialias
    return make(count, 3), make.uniform(0, 1, count), *shapes, *matrices, *lens


SAMPLES = (
    Sample("scales", lambda make: _call(make, 37, False, False)),
    Sample("covariances-antialiased", lambda make: _call(make, 21, True, True)),
    Sample("empty", lambda make: _call(make, 0, False, False)),
)
