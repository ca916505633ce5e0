"""Fit 3D Gaussians to a photograph that ships with scikit-learn, and save the two side by side.

The script is written for `diff_gaussian_rasterization`, which hyperacc supplies where it is not installed.
"""

import argparse
import importlib
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

import hyperacc

DISTANCE, TAN_X = 4.0, 0.4
RATES = {"means": 3e-3, "log_scales": 3e-2, "rotations": 3e-2, "logits": 5e-2, "harmonics": 3e-2}


def load_photo(name, width):
    photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
    photo = photo.resize((width, round(width * photo.height / photo.width)), Image.Resampling.LANCZOS)
    pixels = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8)
    return pixels.view(photo.height, width, 3).permute(2, 0, 1) / 255


def make_rasterizer(photo):
    """A camera at the origin that looks along z."""
    extension = importlib.import_module("diff_gaussian_rasterization")
    _, height, width = photo.shape
    tan_y = TAN_X * height / width
    projection = photo.new_tensor([[1 / TAN_X, 0, 0, 0], [0, 1 / tan_y, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]])
    settings = extension.GaussianRasterizationSettings(
        image_height=height,
        image_width=width,
        tanfovx=TAN_X,
        tanfovy=tan_y,
        bg=photo.mean((1, 2)),
        scale_modifier=1.0,
        viewmatrix=torch.eye(4, device=photo.device),
        projmatrix=projection,
        sh_degree=1,
        campos=photo.new_zeros(3),
        prefiltered=False,
        debug=False,
    )
    return extension.GaussianRasterizer(settings)


def scatter_gaussians(photo, count):
    """Spheres in the colour of the pixel behind them, smaller and closer together where there is detail."""
    _, height, width = photo.shape
    detail = sum(change.abs().mean(0) for change in torch.gradient(photo, dim=(1, 2)))
    density = F.avg_pool2d(detail[None], 5, 1, 2).flatten() + 0.01
    pixels = torch.multinomial(density, count, replacement=True)
    spots = torch.stack([pixels % width - width / 2, pixels // width - height / 2], 1)
    depths = DISTANCE + 0.2 * torch.rand(count, 1, device=photo.device)
    pixel_size = 2 * TAN_X * depths / width
    spacing = (density.sum() / (count * density[pixels, None])).sqrt()
    harmonics = photo.new_zeros(count, 4, 3)
    harmonics[:, 0] = (photo.flatten(1).T[pixels] - 0.5) * 2 * math.sqrt(math.pi)
    return nn.ParameterDict(
        {
            "means": torch.cat([(spots + torch.rand_like(spots)) * pixel_size, depths], 1),
            "log_scales": (0.7 * spacing * pixel_size).log().repeat(1, 3),
            "rotations": photo.new_tensor([1, 0, 0, 0]).repeat(count, 1),
            "logits": photo.new_zeros(count, 1),
            "harmonics": harmonics,
        }
    )


def draw(rasterizer, gaussians):
    return rasterizer(
        means3D=gaussians.means,
        means2D=torch.zeros_like(gaussians.means),
        opacities=gaussians.logits.sigmoid(),
        shs=gaussians.harmonics,
        scales=gaussians.log_scales.exp(),
        rotations=F.normalize(gaussians.rotations),
    )[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", choices=("china", "flower"), default="china")
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--gaussians", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("outputs/gaussians.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.width < 8 or args.gaussians < 1 or args.steps < 1:
        parser.error("--width must be at least 8, and --gaussians and --steps at least 1")
    if args.output.suffix.lower() not in Image.registered_extensions():
        parser.error(f"--output must name a picture, such as fit.png, got {args.output}")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    photo = load_photo(args.photo, args.width).to(args.device)
    gaussians = hyperacc.optimize(scatter_gaussians(photo, args.gaussians), all=False, rasterizer=True)
    rasterizer = make_rasterizer(photo)
    optimizer = torch.optim.Adam([{"params": [gaussians[n]], "lr": lr} for n, lr in RATES.items()], eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    start = time.perf_counter()
    for step in range(args.steps):
        loss = F.mse_loss(draw(rasterizer, gaussians), photo)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == args.steps - 1:
            print(
                f"step {step:4}  PSNR {-10 * loss.log10().item():.2f} dB  {time.perf_counter() - start:.1f} s"
            )

    both = torch.cat([photo, draw(rasterizer, gaussians).detach().clamp(0, 1)], 2)
    Image.fromarray((both * 255).round().byte().permute(1, 2, 0).cpu().numpy()).save(args.output)
    print(f"saved {args.output}: the photograph on the left, the Gaussians on the right")
    outcome = hyperacc.report().to_dict()["features"]["rasterizer"]
    print("rasterizer: {status}, {calls} calls on the {backend} backend ({reason})".format(**outcome))


if __name__ == "__main__":
    main()
