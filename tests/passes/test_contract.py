"""What every pass must do. A pass joins by having a case here."""

import collections
import copy
import gc
import io
import os
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset
from transformers.models.mixtral import modeling_mixtral

import hyperacc
from hyperacc import compat
from hyperacc.compat import generation
from hyperacc.ops.layers.bernoulli import masks
from hyperacc.passes import Phase, passes_of
from hyperacc.passes.host.extensions import Extensions
from tests.helpers import (
    Mixed,
    as_stock,
    assert_matches,
    close,
    feature,
    images,
    only,
    process_state,
    tiny_llama,
)
from tests.perception.models import Detector
from tests.skipping.jobs import checkpointed, groups_of, model_of, own_loss


def checkpointed_llama():
    model = checkpointed(model_of("llama"))
    model.disable_input_require_grads()  # its hook cannot be pickled
    return model


def own_continuation(model):
    tokens = model.generate(TOKENS + 3, do_sample=False, max_new_tokens=3)
    return model(tokens, labels=tokens).loss


#: For each model pass: a model that it changes, and a function from the model to its output.
MIXED = Mixed, lambda model: model(images()[0])
MODELS = {"rmsnorm": MIXED, "matmul": MIXED, "channels_last": MIXED, "compile": MIXED}
MODELS["conv"] = (
    lambda: nn.Conv2d(16, 16, 3),
    lambda model: model(images(96)[0].view(2, 24, 24, 16).permute(0, 3, 1, 2)),
)
MODELS["batchnorm"] = MODELS["norm_act"] = MIXED
MODELS |= dict.fromkeys(
    ("layernorm", "groupnorm", "gelu"),
    (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.GELU(), nn.LayerNorm(8)), MIXED[1]),
)
MODELS["syncbn"] = (lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Mixed()), MIXED[1])
MODELS |= dict.fromkeys(("deform_attn", "focal_loss"), (Detector, lambda model: model(images()[0])))
TOKENS = torch.arange(24).view(2, 12)
LLAMA = tiny_llama, lambda model: model(TOKENS, labels=TOKENS).loss
MODELS |= dict.fromkeys(("rope", "gated_mlp", "cross_entropy"), LLAMA)
MODELS["ignored_labels"] = MODELS["recompute"] = LLAMA
MODELS["experts"] = (lambda: model_of("mixtral"), LLAMA[1])
MODELS["padding"] = tiny_llama, lambda model: own_loss()(model, 0)
MODELS["shared_prefix"] = lambda: model_of("llama"), lambda model: model(**groups_of(0)).loss
MODELS["keep_activations"] = checkpointed_llama, LLAMA[1]
MODELS["generate"] = lambda: model_of("llama"), own_continuation
MODELS |= {"fast_gelu": MIXED, "dropout": (lambda: nn.Sequential(Mixed(), nn.Dropout()), MIXED[1])}
MODELS |= dict.fromkeys(
    ("attention", "bernoulli"),
    (
        lambda: nn.TransformerEncoderLayer(64, 4, 32),
        lambda model: model(images(32)[0].view(96, 1, 64).tile(2, 1)),
    ),
)
OTHERS = {
    Phase.PROCESS: Mixed,
    Phase.OPTIMIZER: lambda: torch.optim.AdamW(Mixed().parameters()),
    Phase.LOADER: lambda: DataLoader(TensorDataset(*images())),
}
SETTINGS = {"compile_backend": "eager", "dataloader_workers": 1}

#: These act only on an accelerator or on an extension, or change nothing. Their own tests check them.
Case = collections.namedtuple("Case", "name phase")
PASSES = [
    Case(row.name, phase)
    for phase in Phase
    for row, cls in passes_of(phase)
    if row.name not in ("collectives", "device_prefetch") and cls is not Extensions
]
if compat.missing("ignored_labels"):
    PASSES = [cls for cls in PASSES if cls.name != "ignored_labels"]
if compat.missing("capture", "ignored_labels"):
    PASSES = [cls for cls in PASSES if cls.name != "shared_prefix"]
if compat.missing("capture", "keep_activations"):
    PASSES = [cls for cls in PASSES if cls.name != "keep_activations"]
if compat.missing("capture", "generate") or generation.unknown_release():
    PASSES = [cls for cls in PASSES if cls.name != "generate"]
if masks.obstacle():
    PASSES = [cls for cls in PASSES if cls.name != "bernoulli"]
if not hasattr(modeling_mixtral, "MixtralExperts"):  # transformers 4 has a module for each expert
    PASSES = [cls for cls in PASSES if cls.name != "experts"]
model_passes = pytest.mark.parametrize("name", [cls.name for cls in PASSES if cls.phase is Phase.MODEL])
every_pass = pytest.mark.parametrize("cls", PASSES, ids=lambda cls: cls.name)
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def huge_pages_and_two_ranks(host, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    host({"sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never"})


def options_for(name):
    return {name: True} | SETTINGS | ({"channels_last": True} if name == "norm_act" else {})


def accelerated(name):
    build, call = MODELS[name]
    stock = build()
    model = only(copy.deepcopy(stock), **options_for(name))
    for _ in range(2 if name == "keep_activations" else 1):  # which first measures a step
        as_stock(lambda: call(stock).sum().backward())
        call(model).sum().backward()
    assert feature(name)["status"] == "applied"
    return model, stock, call


def snapshot(target):
    parts = list(target.modules()) if isinstance(target, nn.Module) else [target]
    objects = [(id(type(part)), {name: id(value) for name, value in vars(part).items()}) for part in parts]
    process = gc.get_threshold(), gc.isenabled(), gc.get_freeze_count() > 1000, dict(os.environ)
    functions = {name: value for name, value in vars(nn.functional).items() if callable(value)}
    return objects, process, os.sched_getaffinity(0), dict(vars(torch.Tensor)), functions, process_state()


def target_of(cls):
    return MODELS[cls.name][0]() if cls.phase is Phase.MODEL else OTHERS[cls.phase]()


@every_pass
def test_twice_is_once_and_undo_restores(cls):
    target = target_of(cls)
    before = snapshot(target)
    changed = only(target, **options_for(cls.name))
    assert feature(cls.name)["status"] in ("applied", "pending")
    once = snapshot(changed)
    assert only(changed, **options_for(cls.name), log_level="error") is changed
    assert snapshot(changed) == once
    hyperacc.undo()
    assert snapshot(target) == before


@every_pass
def test_the_target_is_not_kept_alive(cls):
    target = only(target_of(cls), **options_for(cls.name))
    reference = weakref.ref(target)
    del target
    if reference() is not None:  # a cycle holds it, perhaps
        gc.collect()
    assert reference() is None


@model_passes
def test_the_same_maths(name):
    model, stock, call = accelerated(name)
    if name != "dropout":
        assert_matches(model, stock, call)
    model.eval(), stock.eval()
    assert_matches(model, stock, call)


@model_passes
def test_checkpoints_are_neutral(name):
    model = MODELS[name][0]()
    before = [(key, id(p), p.stride(), p.data_ptr()) for key, p in model.named_parameters()]
    keys = list(model.state_dict())
    MODELS[name][1](only(model, **options_for(name))).sum().backward()
    assert [(key, id(p), p.stride(), p.data_ptr()) for key, p in model.named_parameters()] == before
    state = model.state_dict()
    assert list(state) == keys
    assert all(state[key].data_ptr() == address for key, _, _, address in before), "EMA writes through it"
    safetensors.torch.save_file(state, "model.safetensors")
    fresh = MODELS[name][0]()
    fresh.load_state_dict(safetensors.torch.load_file("model.safetensors"), strict=True)
    assert all(map(torch.equal, fresh.parameters(), model.parameters()))


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    assert b"hyperacc" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@model_passes
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        through_torch_save,
        lambda m: AveragedModel(m).module,
    ],
    ids=["deepcopy", "pickle", "torch.save", "averaged"],
)
def test_a_copy_runs_on_its_own_weights(name, duplicate):
    model, _, call = accelerated(name)
    twin = duplicate(model.eval())
    before = call(model)
    close(call(twin), before)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert not torch.allclose(call(twin), before)
    assert torch.equal(call(model), before)


@model_passes
def test_no_module_changes_its_class_or_its_attributes(name):
    model, stock, _ = accelerated(name)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
    assert repr(model) == repr(stock)


def test_a_layer_parametrized_after_the_swap_trains_copies_and_survives_undo():
    model, stock = (nn.Sequential(nn.Conv2d(3, 4, 1), nn.Linear(8, 8)) for _ in range(2))
    stock.load_state_dict(model.state_dict())
    only(model, matmul=True, channels_last=True)
    for layer in (*model, *stock):
        nn.utils.parametrizations.weight_norm(layer)
    for candidate in (model, copy.deepcopy(model)):
        assert_matches(candidate, stock, MIXED[1])
    hyperacc.undo()
    assert_matches(model, stock, MIXED[1], 0)
