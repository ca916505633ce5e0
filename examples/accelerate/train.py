"""An ordinary Accelerate script, which never mentions hyperacc. From this folder, run:

accelerate launch --config hyperacc.yaml train.py
"""

import argparse
import itertools

import torch
from accelerate import Accelerator
from text import rows, small_llama

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()

torch.manual_seed(0)
accelerator = Accelerator()
model = small_llama()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = torch.utils.data.DataLoader(rows(), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for step, batch in enumerate(itertools.islice(loader, arguments.steps), start=1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
accelerator.end_training()
