"""A job with nothing to gain: matrix products on small tensors, and a fused optimizer. From this folder, run:

hyperacc tune -- python no_gain.py
"""

import torch
from pace import paced
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(160, 160)))

    def forward(self, x):
        for _ in range(60):
            x = x @ self.weight
        return x


if __name__ == "__main__":
    torch.manual_seed(0)
    model, x = Model(), torch.randn(160, 160)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
    for _ in paced():
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
