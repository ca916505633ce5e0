"""Counts a loop's steps and prints their mean time, so that a plan can be checked without the tuner."""

import argparse
import itertools
import time

WARM_UP = 20


def paced(batches=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_known_args()[0].steps
    if steps <= WARM_UP:
        parser.error(f"--steps must exceed the {WARM_UP} of warm-up")
    for step, batch in enumerate(itertools.count() if batches is None else batches):
        if step == WARM_UP:
            start = time.perf_counter()
        if step == steps:
            print(f"{1000 * (time.perf_counter() - start) / (steps - WARM_UP):.1f} ms a step")
            return
        yield batch
