"""A small classifier that waits for its data, as on network storage. From this folder, run:

hyperacc tune -- python loader_bound.py
"""

import time

import torch
from pace import paced
from torch import nn


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.002)  # stands in for the read
        label = index % 10
        return torch.randn(3, 32, 32) + label / 10, label


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in paced(torch.utils.data.DataLoader(Images(), batch_size=16, shuffle=True)):
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
