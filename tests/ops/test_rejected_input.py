"""Indices that stock rejects are rejected on every backend and by every way into a kernel."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.perception.voxel import scatter
from hyperacc.ops.transformer.cross_entropy import into_gradient
from tests.helpers import DEVICES

#: A failed assertion on a real GPU would end the whole test run, so Triton's kernels are only interpreted.
ON_THE_HOST = [name for name, device in DEVICES.items() if torch.device(device).type == "cpu"]
KERNELS = [name for name in ON_THE_HOST if name != "reference"]

LOSSES = {
    "cross_entropy": ops.cross_entropy,
    "linear_cross_entropy": lambda x, target: ops.linear_cross_entropy(x, torch.eye(5).to(x), target),
    "into_gradient": lambda x, target: into_gradient(x, target, torch.ones(3), -100, 0.0),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_label_out_of_range(backend, loss, dtype):
    with use_backend(backend):
        assert LOSSES[loss](torch.ones(3, 5, dtype=dtype), torch.tensor([0, -100, 4])).isfinite().all()
        for label in (5, -1, 2**40):
            with pytest.raises(IndexError, match="out of bounds"):
                LOSSES[loss](torch.ones(3, 5, dtype=dtype), torch.tensor([0, -100, label]))


@pytest.mark.parametrize("backend", KERNELS)
def test_a_point_in_a_voxel_that_does_not_exist(backend):
    arguments = torch.zeros(1, 2), torch.tensor([2]).int(), torch.ones(2).int(), scatter.SUM
    with use_backend(backend), pytest.raises((IndexError, RuntimeError), match="voxel that does not exist"):
        scatter.operator.gradients(torch.ones(2, 2), *arguments)


def test_a_compiled_focal_loss_rejects_a_class_out_of_range():
    loss = torch.compile(ops.softmax_focal_loss, backend="aot_eager", fullgraph=True)
    assert loss(torch.zeros(2, 3), torch.tensor([0, 2])).isfinite()
    with pytest.raises(RuntimeError, match="out of range"):
        loss(torch.zeros(2, 3), torch.tensor([0, 3]))


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: ops.softmax_focal_loss(torch.zeros(2, 3), ids[:, 0]),
        lambda ids: ops.routed_experts(
            torch.ones(2, 8), ids, ids.float(), torch.ones(2, 16, 8), torch.ones(2, 8, 8)
        ),
    ],
    ids=["focal_loss", "experts"],
)
def test_off_the_host_the_check_reads_no_value(call):
    """Meta tensors have no values, so a check that waited for one would raise."""

    class Stop(Exception):
        pass

    class UntilTheCheck(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._assert_async.msg:
                raise Stop
            return function(*args, **kwargs or {})

    with torch.device("meta"), UntilTheCheck(), pytest.raises(Stop):
        call(torch.zeros(2, 1, dtype=torch.int64))
