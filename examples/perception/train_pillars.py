"""Trains a small PointPillars-like network to mark cars in simulated lidar scans.

It is written against mmcv. With `mmcv-lite`, which has no extension, hyperacc supplies the operators.
"""

import argparse
import os

os.environ.update(HA_USE_VOXEL="1", HA_USE_FOCAL_LOSS="1")
import hyperacc.auto  # before mmcv.ops

# isort: split
import torch
from mmcv.ops import DynamicScatter, Voxelization, sigmoid_focal_loss
from torch import nn

SIDE, CELLS = 0.5, 64
GRID = [SIDE, SIDE, 4.0], [0.0, 0.0, -1.0, SIDE * CELLS, SIDE * CELLS, 3.0]


def scan() -> tuple[torch.Tensor, torch.Tensor]:
    """Points on the ground, on six cars and on six poles, and a map of the cells that hold a car."""
    parts = [torch.rand(6000, 3) * torch.tensor([32, 32, 0.1])]
    cars = torch.zeros(CELLS, CELLS, dtype=torch.bool)
    for x, y in torch.randint(CELLS - 8, (6, 2)).tolist():
        length, width = (8, 4) if torch.rand(()) < 0.5 else (4, 8)
        cars[y : y + width, x : x + length] = True
        parts.append((torch.rand(150, 3) * torch.tensor([length, width, 3]) + torch.tensor([x, y, 0])) * SIDE)
        parts.append(
            torch.rand(40, 3) * torch.tensor([0.3, 0.3, 2.5]) + torch.rand(3) * torch.tensor([31, 31, 0])
        )
    return torch.cat(parts), cars


class Pillars(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.cells_of = Voxelization(*GRID, max_num_points=-1)
        self.mean, self.most = (DynamicScatter(*GRID, average_points=mean) for mean in (True, False))
        self.encode = nn.Sequential(nn.Linear(3, width), nn.ReLU())
        layers = [nn.Conv2d(2 * width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
        self.head = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(width, 1, 1))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        cells = self.cells_of(points)
        features = self.encode(points - cells.flip(1) * torch.tensor([SIDE, SIDE, 0], device=points.device))
        (mean, pillars), (most, _) = self.mean(features, cells), self.most(features, cells)
        canvas = features.new_zeros(CELLS, CELLS, 2 * features.shape[1])
        canvas[pillars[:, 1], pillars[:, 2]] = torch.cat([mean, most], 1)
        return self.head(canvas.permute(2, 0, 1)[None])[0, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Pillars().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(1, steps + 1):
        points, cars = (t.to(device) for t in scan())
        logits = model(points)
        classes = (~cars).long().flatten()  # 0 is a car, and 1 is background
        loss = sigmoid_focal_loss(logits.reshape(-1, 1), classes, 2.0, 0.75)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == steps:
            found = logits > 0
            print(
                f"step {step}  loss {loss.item():.5f}  IoU {(found & cars).sum() / (found | cars).sum():.2f}"
            )
    print(hyperacc.report())


if __name__ == "__main__":
    main()
