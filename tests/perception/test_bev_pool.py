import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyperacc import ops
from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.bev_pool.samples import arguments
from tests.helpers import DEVICES, agree, feature, on_threads, only, ran

SHAPE = [2, 2, 3, 4]


def by_hand(x, coords, shape):
    grid = x.new_zeros(*shape, x.shape[1])
    return grid.index_put(tuple(coords.long()[:, [3, 2, 0, 1]].T), x, accumulate=True)


@given(
    st.integers(0, 50),
    st.integers(1, 35),
    st.lists(st.integers(1, 3), min_size=4, max_size=4),
    st.sampled_from(list(DEVICES)),
)
def test_property_intervals_in_any_order_sum_into_their_cells(rows, channels, shape, backend):
    x, coords, lengths, starts = arguments(
        Maker(torch.float32, DEVICES[backend], rows), rows, channels, shape
    )
    order = torch.randperm(len(starts))
    with use_backend(backend):
        agree(
            lambda x: ops.bev_pool(x, coords.long(), lengths[order], starts[order], shape),
            lambda x: by_hand(x, coords, shape),
            x,
        )


def test_threads_share_the_cells():
    x, *rest = arguments(Maker(torch.float32), 9000, 80, shape := [2, 1, 20, 30])
    on_threads(
        3, lambda: agree(lambda x: ops.bev_pool(x, *rest, shape), lambda x: by_hand(x, rest[0], shape), x)
    )


def test_the_rows_are_not_kept_for_backward():
    tensors = arguments(Maker(torch.float32), 40, 8, SHAPE)
    assert 0 not in probe.saved_inputs(lambda *t: ops.bev_pool(*t, SHAPE), tensors)


def outcome(backend, x, *integers):
    with use_backend(backend):
        try:
            return ops.bev_pool(*(t.to(DEVICES[backend]) for t in (x, *integers)), SHAPE).cpu().tolist()
        except IndexError as error:
            return str(error)


@given(st.integers(1, 3), st.integers(0, 99), st.integers(-2, 32) | st.sampled_from([2**31 - 1, -(2**31)]))
def test_property_any_changed_index_gives_the_same_result_or_error_on_each_backend(which, place, value):
    tensors = list(arguments(Maker(torch.float32), 30, 3, SHAPE))
    tensors[0] = tensors[0].detach().mul(8).round()
    tensors[which].view(-1)[place % tensors[which].numel()] = value
    expected = outcome("reference", *tensors)
    assert all(outcome(backend, *tensors) == expected for backend in DEVICES)


@pytest.mark.parametrize(
    ("coords", "lengths", "starts", "message"),
    [
        ([0, 0, 1], [2, 2], [0, 2], "interval 1 has start 2 and length 2, but there are 3 rows"),
        ([0, 0, 1], [2, 2**32 + 1], [0, 2], "interval 1 has start 2"),
        ([0, 0, 3], [2, 1], [0, 2], r"row 2 has .* \[3, 0, 0, 0\], outside a grid of \[3, 4, 2, 2\]"),
        (
            [0, 0, 1],
            [0, 2],
            [2, 1],
            "interval 1 holds rows of several cells.* lengths come before the starts",
        ),
        ([0, 1, 0], [1, 1, 1], [0, 1, 2], "several intervals have the same cell"),
    ],
)
def test_bad_intervals_are_named(device, coords, lengths, starts, message):
    integers = [[x, 0, 0, 0] for x in coords], lengths, starts
    with pytest.raises(IndexError, match=message):
        ops.bev_pool(
            torch.ones(3, 2, device=device), *(torch.tensor(v, device=device) for v in integers), SHAPE
        )


#: Calls the extension as BEVFusion does, with the sizes as tensors.
CALLER = """
import torch
from . import bev_pool_ext as ext

class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *indices):
        ctx.rest = *indices, 2, *torch.tensor([2, 3, 4])
        return ext.bev_pool_forward(x, *ctx.rest)

    @staticmethod
    def backward(ctx, grad):
        return ext.bev_pool_backward(grad, *ctx.rest), None, None, None
"""
BUILT = """
from tests.perception.test_bev_pool import by_hand

def bev_pool_forward(x, coords, lengths, starts, *shape):
    assert (starts + lengths).max() <= len(x), "reads out of bounds"
    return by_hand(x, coords, shape)

def bev_pool_backward(grad, coords, *_):
    return grad[tuple(coords.long()[:, [3, 2, 0, 1]].T)]
"""


@pytest.mark.parametrize("built", [False, True], ids=["supplied", "replaced"])
def test_bevfusions_extension(project, built):
    project({"fusion/__init__.py": CALLER} | ({"fusion/bev_pool_ext.py": BUILT} if built else {}))
    only(nn.Identity(), bev_pool=True)
    pool = importlib.import_module("fusion").Pool.apply
    x, coords, lengths, starts = arguments(Maker(torch.float32), 60, 5, SHAPE)
    with pytest.raises(IndexError, match="but there are 60 rows"):
        pool(x, coords, lengths, starts + 1)
    agree(lambda x: pool(x, coords, lengths, starts), lambda x: by_hand(x, coords, SHAPE), x)
    assert ran("bev_pool") and ("supplied" in feature("bev_pool")["reason"]) != built
