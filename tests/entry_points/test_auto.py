import json
import re

import pytest

from tests.helpers import needs, python

TRAIN = """
def train():
    import torch
    from tests.helpers import Mixed, images
    torch.manual_seed(0)
    model = Mixed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(images()[0]).sum().backward()
        optimizer.step()

def show(*values):
    import hyperacc, json
    print(json.dumps([hyperacc.report().to_dict()["features"], *values]))
"""


def script(code, **flags):
    done = python(TRAIN + code, env=flags)
    return *json.loads(done.stdout), done.stderr


def test_without_a_flag_nothing_happens():
    features, torch_loaded, log = script("import hyperacc.auto, sys; show('torch' in sys.modules)")
    assert ({entry["status"] for entry in features.values()}, torch_loaded, log) == ({"off"}, False, "")


def test_a_mistyped_flag_warns():
    assert "Did you mean 'HA_USE_RMSNORM'" in script("import hyperacc.auto; show()", HA_USE_RMSNROM="1")[-1]


def test_host_flags_act_at_import_and_torch_is_not_imported():
    code = "import hyperacc.auto, gc, sys; show(gc.get_threshold()[0], 'torch' in sys.modules)"
    _, threshold, torch_loaded, log = script(code, HA_USE_ALL="1", HA_GC_GEN0="77", RANK="6", WORLD_SIZE="8")
    assert (threshold, torch_loaded) == (77, False)
    assert re.match(
        r"[\d: -]{19} - RANK 6\|8 - hyperacc.auto - INFO - HyperAcc ready: (\d+)/\1 hooks active\. ", log
    )


@pytest.mark.parametrize(
    "imports",
    ["import hyperacc.auto", "import torch, hyperacc.auto", "import hyperacc.auto, hyperacc.ops"],
)
def test_one_flag_enables_one_feature_in_any_import_order(imports):
    features, log = script(f"{imports}; train(); train(); show()", HA_USE_RMSNORM="1", HA_HOOKS_SILENT="0")
    assert [name for name, entry in features.items() if entry["status"] != "off"] == ["rmsnorm"]
    assert features["rmsnorm"]["calls"] == 4
    assert log.count("[rmsnorm] Hooked torch.nn.Module") == 1


def test_eager_hooks_and_the_log_level():
    code = "import hyperacc.auto, sys; show('torch' in sys.modules)"
    flags = {"HA_USE_RMSNORM": "1", "HA_HOOKS_LAZY": "0", "HA_LOG_LEVEL": "warning"}
    # Without tests/quick_start, whose `gc.freeze` makes Triton 3.9 report leaks at exit.
    assert script(code, PYTHONPATH=None, **flags)[1:] == (True, "")


def test_loaders_are_tuned_and_undo_removes_every_hook():
    code = """
import torch
from torch.utils.data import DataLoader
from torch.optim import Optimizer
hooked = lambda: [torch.nn.Module.__call__, DataLoader.__init__, DataLoader.__iter__, Optimizer.__init__]
before, early = hooked(), DataLoader(range(4))
import hyperacc.auto
late, items = DataLoader(range(4)), [int(item) for item in early]
workers = [early.num_workers, late.num_workers]
hyperacc.undo()
show(items, workers, hooked() == before, late.num_workers)
"""
    assert script(code, HA_USE_DATALOADER="1", HA_DATALOADER_WORKERS="2")[1:-1] == (
        [0, 1, 2, 3],
        [2, 2],
        True,
        0,
    )


def test_keywords_beat_flags():
    code = """
import hyperacc.auto, torch
hyperacc.optimize(torch.nn.RMSNorm(4), rmsnorm=False)(torch.ones(4))
show()
"""
    assert script(code, HA_USE_RMSNORM="1")[0]["rmsnorm"]["calls"] == 0


@needs("torch", "2.10")
def test_the_compile_flag_reaches_a_plain_loop():
    features, _ = script(
        "import hyperacc.auto; train(); show()", HA_USE_COMPILE="1", HA_COMPILE_BACKEND="eager"
    )
    assert (features["compile"]["graphs"], features["compile"]["calls"]) == (1, 2)


def test_what_it_came_too_late_for_is_named():
    code = """
from tests.lightning_job import *
made = trainer()
import hyperacc.auto
made.fit(Module(), loader())
show()
"""
    features, log = script(code, HA_USE_RMSNORM="1")
    assert "Too late: a Trainer was made before" in log
    assert features["rmsnorm"]["calls"] == 8


def test_the_accelerate_flag_brings_the_default_set():
    code = """
import hyperacc.auto, accelerate, torch
accelerate.Accelerator(cpu=True).prepare(torch.nn.Conv2d(3, 3, 1))(torch.ones(1, 3, 2, 2))
show()
"""
    features, _ = script(code, HA_USE_ACCELERATE="1")
    assert [features[name]["status"] for name in ("accelerate", "gc", "channels_last")] == ["applied"] * 3
