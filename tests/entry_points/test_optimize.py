import json
from pathlib import Path

import pytest
import torch

import hyperacc
from tests.helpers import Mixed, feature, images, python, ran


def losses(prepare):
    torch.manual_seed(0)
    model = prepare(Mixed())
    optimizer = prepare(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
    found = []
    for x, y in prepare(
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*images(32)), 4, shuffle=True)
    ):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


def test_a_plain_loop_follows_stock(log):
    stock = losses(lambda target: target)
    assert losses(lambda target: hyperacc.optimize(target, rmsnorm=True)) == pytest.approx(stock, rel=1e-4)
    assert ran("rmsnorm")
    assert feature("optimizer")["calls"] == 8
    assert sum("HyperAcc report" in line for line in log) == 1
    assert "rmsnorm" in str(hyperacc.report()).split("\n", 1)[1]


def test_pending_until_the_first_call():
    model = hyperacc.optimize(Mixed(), rmsnorm=True)
    assert feature("rmsnorm")["status"] == "pending"
    model(images()[0])
    assert feature("rmsnorm")["status"] == "applied"


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="got list"):
        hyperacc.optimize([])


def test_the_report_is_written_at_exit():
    python(
        "import torch, hyperacc as h\n"
        "h.optimize(torch.nn.RMSNorm(4), rmsnorm=1, report='r.json')(torch.ones(4))"
    )
    assert json.loads(Path("r.json").read_text())["features"]["rmsnorm"]["calls"] == 1
