import random

import numpy as np
import pytest
import torch

from hyperacc.runtime import random_state

DRAWS = [random.random, lambda: torch.rand(()).item(), np.random.rand]


def test_a_seed_gives_each_library_its_known_stream():
    with random_state.preserved():
        random_state.seed(2**32 + 5)
        drawn = [draw() for draw in DRAWS]
    assert drawn == [
        random.Random(2**32 + 5).random(),
        torch.rand((), generator=torch.Generator().manual_seed(2**32 + 5)).item(),
        np.random.RandomState([5, 1, 1]).rand(),
    ]


@pytest.mark.parametrize("draw", DRAWS, ids=["python", "torch", "numpy"])
def test_a_draw_shows_in_the_fingerprint_and_is_taken_back(draw):
    before = random_state.fingerprint()
    with random_state.preserved():
        draw()
        assert random_state.fingerprint() != before
    assert random_state.fingerprint() == before
