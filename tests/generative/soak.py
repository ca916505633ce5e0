"""Compares new random jobs with stock for a while, and prints each that differs."""

import argparse
import itertools
import sys
import time
import traceback

import pytest
import torch

from tests.generative.jobs import draw_job
from tests.generative.test_random_jobs import difference
from tests.invisible.conftest import serve_small_tensors

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--seed", type=int, default=1000, help="of the first job")
parser.add_argument("--capture-every", type=int, default=20, metavar="N", help="capture every Nth job")
parser.add_argument("--pack-every", type=int, default=10, metavar="N", help="pack every Nth job")
parser.add_argument("--merge-every", type=int, default=11, metavar="N", help="merge every Nth job")
parser.add_argument("--keep-every", type=int, default=7, metavar="N", help="checkpoint every Nth job")
parser.add_argument("--sample-every", type=int, default=13, metavar="N", help="sample in every Nth job")
parser.add_argument("--vision", action="store_true", help="draw only deep convolutional models")
arguments = parser.parse_args()

serve_small_tensors(pytest.MonkeyPatch())
torch.set_num_threads(1)
end, failures = time.monotonic() + 60 * arguments.minutes, 0
for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(arguments.seed)):
    captures, packs = (seed + 1) % arguments.capture_every == 0, seed % arguments.pack_every == 0
    merges = seed % arguments.merge_every == 0
    keeps, samples = seed % arguments.keep_every == 0, seed % arguments.sample_every == 0
    job = draw_job(seed, captures, packs, merges, keeps, samples, sees=arguments.vision)
    if captures or packs or merges or keeps or samples:
        torch.compiler.reset()
    try:
        found = difference(job)
    except Exception:
        found = traceback.format_exc()
    if found:
        failures += 1
        print(f"seed {seed}: {found}\n{job}", flush=True)
print(f"{failures} of the jobs with seeds {arguments.seed} to {seed} differ")
sys.exit(failures > 0)
