"""A small language model in a plain loop, whose step is all arithmetic. From this folder, run:

hyperacc tune -- python compute_bound.py
"""

import torch
from pace import paced
from torch import nn

VOCABULARY, WIDTH, INNER = 32_000, 64, 1024


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, INNER), nn.SiLU(), nn.RMSNorm(INNER), nn.Linear(INNER, WIDTH))
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.loss = nn.CrossEntropyLoss()

    def forward(self, tokens):
        x = self.embed(tokens[:-1])
        for block in self.blocks:
            x = x + block(x)
        return self.loss(self.head(x), tokens[1:])


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in paced():
        tokens = (torch.randint(500, ()) + torch.arange(289)) % VOCABULARY  # the task is to count
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train()
