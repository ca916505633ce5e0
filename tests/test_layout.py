"""Each idea has one place: features in their folders, and devices in their adapters."""

import importlib.util
import pickle
import re
import runpy

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.engine import Engine
from hyperacc.hardware import devices
from hyperacc.options import FEATURES, resolve
from hyperacc.passes import Job, Phase, passes_of
from tests.helpers import ROOT, Mixed, assert_matches, feature, images, python, ran, with_twin

DEVICE_NAME = re.compile(r"""["'](cuda|npu|xpu)["':]|\bis_cuda\b|\btorch\.(cuda|npu)\b|[=!]= ["']cpu["']""")
#: The choices of a flag, and the lists of tensor attributes that a layout region and lazy logits let through.
MAY_SPELL_DEVICES = ("hardware/", "compat/", "cli/bench.py", "passes/model/channels_last/")
MAY_SPELL_DEVICES += ("passes/model/ignored_labels/lazy.py",)


def test_every_feature_has_code_under_its_own_name():
    applied = {row.name for phase in Phase for row, _ in passes_of(phase)}
    for row in FEATURES:
        assert importlib.util.find_spec(row.module), row.module
        assert row.name in applied or row.package == "callbacks" or row.stands_for


def test_generated_files_are_current():
    for file, render in runpy.run_path(ROOT / "scripts/generate.py")["GENERATED"].items():
        assert file.read_text() == render(file.read_text()), "run `make generate`"


def test_only_adapters_know_a_devices_name():
    package = ROOT / "hyperacc"
    found = [
        f"{file}:{number}: {line.strip()}"
        for file in package.rglob("*.py")
        if not file.relative_to(package).as_posix().startswith(MAY_SPELL_DEVICES)
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if DEVICE_NAME.search(line)
    ]
    assert not found


class Toy(devices.Device):
    refuses_channels_last = "a toy has one layout"
    collectives = "ToyCCL"


def test_the_engine_decides_by_the_adapter_that_it_is_given():
    Engine(resolve()).take_model(Mixed(), Job(Toy("cpu")))
    assert feature("channels_last")["reason"] == "a toy has one layout"
    assert feature("collectives")["reason"] == "ToyCCL keeps its own defaults"
    assert feature("matmul")["reason"] == "it applies to CPU training only"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there Triton does not interpret CPU tensors")
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_adapter_chooses_the_kernels(backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(Toy, "backend", lambda self: backend)
    monkeypatch.setitem(devices.ADAPTERS, "cpu", Toy)
    assert ops.backend_for(torch.ones(2)) == backend
    model, stock = with_twin(Mixed(), rmsnorm=True)
    assert_matches(model, stock, lambda m: m(images()[0]))
    assert ran("rmsnorm", backend)


#: Where the first release defined each name of `hyperacc.ops`, which is what its pickles say.
FORMER_HOMES = {
    "batchnorm.layer": "SyncBatchNorm",
    "deform_agg": "deformable_aggregation",
    "deform_attn": "ms_deform_attn",
    "entropy": "cross_entropy",
    "focal": "sigmoid_focal_loss softmax_focal_loss",
    "gated": "geglu swiglu",
    "gaussians": "rasterize_gaussians",
    "gaussians.camera": "Camera",
    "gaussians.rendering": "Rendering",
    "gelu": "fast_gelu",
    "linear_entropy": "linear_cross_entropy",
    "masking": "dropout dropout_add",
    "operator": "backend_for",
    "polygon": "soft_polygon",
    "rmsnorm": "rms_norm",
    "rotary": "rope",
    "scatter": "dynamic_scatter",
    "voxel": "voxelization",
}


def test_pickles_that_name_former_modules_load():
    for module, names in FORMER_HOMES.items():
        for name in names.split():
            assert pickle.loads(f"chyperacc.ops.{module}\n{name}\n.".encode()) is getattr(hyperacc.ops, name)


def test_a_model_pickled_by_the_first_release_loads_in_a_fresh_process(tmp_path):
    data = pickle.dumps(nn.Sequential(ops.SyncBatchNorm(3)), protocol=2)
    former = data.replace(ops.SyncBatchNorm.__module__.encode(), b"hyperacc.ops.batchnorm.layer")
    assert former != data
    (tmp_path / "model.pickle").write_bytes(former)
    done = python("import pickle; print(pickle.load(open('model.pickle', 'rb'))[0])")
    assert done.stdout.startswith("SyncBatchNorm(3,")
