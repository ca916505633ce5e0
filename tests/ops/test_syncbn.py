"""Two real Gloo ranks against float64 BatchNorm on the joined batch."""

import inspect
import sys

import pytest
import torch
from torch import nn

from hyperacc.ops import SyncBatchNorm
from hyperacc.ops.layers.syncbn import cpu
from tests.helpers import assert_matches, close, feature, only, randomized, run
from tests.ops import syncbn_ranks as job

PLAIN = {1: nn.BatchNorm1d, 2: nn.BatchNorm1d, 3: nn.BatchNorm2d, 4: nn.BatchNorm3d}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    variables = {"RESULTS": str(folder), "TRITON_INTERPRET": "1"}
    run(*launcher, "--nproc-per-node=2", "-m", job.__name__, env=variables)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize(("name", "rule"), job.CASES)
def test_two_ranks_equal_batchnorm_on_the_joined_batch(ranks, name, rule):
    layer, batches = job.layer_case(name, PLAIN[len(job.LAYERS[name][1])])
    expected = job.run_layer(layer.double(), batches.double(), rule == "penalty")
    first, second = (seen[name, rule] for seen in ranks)
    tolerance = 1e-4 if rule == "penalty" else 1e-5
    for key in ("y", "dx"):
        close(torch.cat([first[key], second[key]]).double(), expected[key], tolerance)
    for one, other, want in zip(first["grads"], second["grads"], expected["grads"], strict=True):
        close((one + other).double(), want, tolerance)
    for seen in (first, second):
        for got, want in zip(seen["buffers"], expected["buffers"], strict=True):
            close(got.double(), want.double())


@pytest.mark.parametrize("way", ["lightning", *job.WAYS])
def test_each_way_in_trains_like_one_process(ranks, way):
    model = job.network().double()
    job.train(model, [x.double() for x in job.steps()], ranks=1)
    for seen in ranks:
        assert list(seen[way]["state"]) == list(model.state_dict())
        for got, want in zip(seen[way]["state"].values(), model.state_dict().values(), strict=True):
            close(got.double(), want.double(), 1e-4)
        if way == "compile":
            assert seen[way]["compile"]["graphs"] == 1
        elif way != "module":
            assert [seen[way]["report"][key] for key in ("status", "backend", "calls")] == [
                "applied",
                "cpu",
                6,
            ]
        assert way != "lightning" or seen[way]["reverted"]


def test_one_collective_each_way_and_no_value_is_read_back(ranks):
    for seen in ranks:
        assert seen["traffic"]["collectives"] == [[2 * 19 + 1] * 2, [2 * 19] * 2]
        assert "aten::lerp_" in seen["traffic"]["operators"]
        assert not seen["traffic"]["operators"] & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"}


def test_the_message_is_torchs(ranks):
    x = job.layer_case("uneven", SyncBatchNorm)[1][-1, 0, 1:]
    expected = x.mean(0), (x.var(0, correction=0) + 1e-5).rsqrt(), torch.tensor([6.0])
    close(ranks[1]["traffic"]["message"], torch.cat(expected))


def test_a_group_of_one_and_a_step_without_any_value(ranks):
    for rank, seen in enumerate(ranks):
        close(torch.stack(seen["groups"]["alone"]), torch.full((2, 3), float(rank)))
        assert [t.tolist() for t in seen["groups"]["nobody"]] == [[1, 1, 1], [0, 0, 0]]


def test_after_undo_ddp_refuses_again(ranks):
    assert "only work with GPU" in ranks[0]["refusal"]


def test_the_constructor_and_the_state_are_torchs():
    ours, theirs = (inspect.signature(cls).parameters for cls in (SyncBatchNorm, nn.SyncBatchNorm))
    assert [(p.name, p.default) for p in theirs.values()] == [(p.name, p.default) for p in ours.values()][
        : len(theirs)
    ]
    stock, layer = randomized(nn.SyncBatchNorm(4, 1e-3, None)), SyncBatchNorm(4, 1e-3, None)
    layer.load_state_dict(stock.state_dict())
    for training in (True, False):
        assert_matches(layer.train(training), stock.train(training), lambda m: m(torch.randn(5, 4, 3)))
    assert list(SyncBatchNorm(4, bias=False, track_running_stats=False).state_dict()) == ["weight"]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(4), "at least 2D"),
        (torch.ones(4, 0), "non-zero"),
        (torch.ones(4, 5), r"weight is \[3\] on cpu.*\[4, 5\]"),
        (torch.ones(4, 3, dtype=torch.int64), "floating-point"),
    ],
)
def test_bad_input_is_named(x, message):
    for layer in (SyncBatchNorm(3), only(nn.SyncBatchNorm(3), syncbn=True)):
        with pytest.raises(ValueError, match=message):
            layer(x)


def test_other_variants_and_plain_batchnorm_keep_their_own():
    class NaiveSyncBatchNorm1d(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + 1

    mmcv = type("SyncBatchNorm", (nn.Module,), {"__module__": "mmcv.ops.sync_bn"})
    others = [NaiveSyncBatchNorm1d(3), mmcv(), nn.BatchNorm1d(3), SyncBatchNorm(3)]
    classes = [id(type(layer)) for layer in others]
    only(nn.ModuleList([*others, nn.SyncBatchNorm(3)]), syncbn=True)
    assert [id(type(layer)) for layer in others] == classes
    reason = feature("syncbn")["reason"]
    assert "own way: mmcv's SyncBatchNorm, tests's NaiveSyncBatchNorm1d; 1 module" in reason


def test_a_wrong_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(cpu.STEPS, "input_grad", lambda grad, *_: grad)
    layer = only(nn.SyncBatchNorm(3), syncbn=True, strict=False)
    assert_matches(layer, nn.BatchNorm1d(3), lambda m: m(torch.randn(9, 3)))
    assert feature("syncbn")["status"] == "reverted"
