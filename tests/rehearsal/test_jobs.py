"""Whole Lightning jobs under the default set, on a real or simulated GPU. Steps are compared with stock's."""

import copy

import lightning
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader

import hyperacc
from tests.helpers import as_stock, assert_same, close, feature, needs, ran, slow
from tests.perception.models import Detector
from tests.rehearsal import gpu
from tests.skipping.jobs import batch_of, model_of, skipped, with_lora

pytestmark = [gpu.on_device, needs("torch", "2.10")]
LAYERS, STEPS = 12, 4
#: An older torch compiles more graphs, and has a batch's mask read back from the device once in each step.
IS_NEW_TORCH = torch.__version__ >= "2.14"


class Module(lightning.LightningModule):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.loss_of, self.steps, self.validation = model, loss_of, [], []

    def training_step(self, batch):
        torch.manual_seed(self.global_step)
        self.loss = self.loss_of(self.model, batch)
        return self.loss

    def on_after_backward(self):
        grads = [p.grad if p.grad is None else p.grad.clone() for p in self.parameters()]
        self.steps.append((self.loss.detach(), grads, [buffer.clone() for buffer in self.buffers()]))

    def validation_step(self, batch):
        self.validation.append(self.loss_of(self.model, batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 1e-3, momentum=0.9)


def fit(module, batches, *callbacks):
    """One batch is validated before training, and two in the middle and at the end."""
    trainer = lightning.Trainer(
        **gpu.trainer_settings(),
        max_epochs=1,
        val_check_interval=2,
        num_sanity_val_steps=1,
        callbacks=list(callbacks),
        **dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        ),
    )
    trainer.fit(module, DataLoader(batches, None), DataLoader(batches[:2], None))
    return module


def compare_with_stock(model, loss_of, batches, tolerance=5e-4, **options):
    stock = as_stock(fit, Module(copy.deepcopy(model), loss_of), batches)
    ours = fit(Module(model, loss_of), batches, hyperacc.HyperAccCallback(**gpu.OPTIONS | options))
    for actual, expected in zip(ours.steps, stock.steps, strict=True):
        assert_same(actual, expected, tolerance)
    close(torch.stack(ours.validation), torch.stack(stock.validation), tolerance)
    assert len(ours.steps) == len(batches) and feature("optimizer")["calls"] == len(batches)
    return ours


def rehearse(model, loss_of, batches, **options):
    ours = compare_with_stock(model, loss_of, batches, **options)
    assert feature("device_prefetch")["calls"] == len(batches) + len(ours.validation)


def own_loss(model, batch):
    return model(**batch).loss


def dense():
    """Lengths vary, and the last batch is short."""
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 14), (4, 15), (4, 13), (3, 18)
    batches = [torch.randint(3, 96, shape, generator=generator) for shape in shapes]
    return [{"input_ids": tokens, "labels": tokens} for tokens in batches]


@pytest.mark.parametrize(
    ("kind", "change", "backend"),
    [
        ("llama", None, "eager"),
        slow("llama", "lora and checkpoints", "eager"),
        slow("llama", "lora and reentrant checkpoints", "aot_eager"),
        slow("bert", None, "aot_eager"),
        slow("gpt2", None, "aot_eager"),
        slow("qwen3_moe", None, "aot_eager"),
    ],
)
def test_every_block_of_every_step_runs_a_shared_graph(kind, change, backend, monkeypatch):
    monkeypatch.setattr(gpu, "inner", backend)
    head = "MaskedLM" if kind == "bert" else "CausalLM"
    model = model_of(kind, head, num_hidden_layers=LAYERS, initializer_range=0.05)
    if change:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in change})
    model = with_lora(model, 0.1) if change and "lora" in change else model
    rehearse(model, own_loss, dense(), keep_activations=False)  # so that every checkpoint recomputes
    assert sum(gpu.runs.values()) == LAYERS * (STEPS * (2 if change else 1) + 5)
    assert "eagerly" not in feature("compile")["reason"]
    # For the first shape, any length and any size of batch, and for the first two in validation.
    assert not IS_NEW_TORCH or (len(gpu.graphs) == 5 if not change else len(gpu.graphs) < LAYERS)
    assert not any(gpu.graphs), "the compiler fuses a block's own maths"
    assert feature("ignored_labels")["calls"] == STEPS and ran("cross_entropy", "triton")
    # The final norm lies outside the blocks. Without gradients, so small an input is left to the original.
    assert kind not in ("llama", "qwen3_moe") or feature("rmsnorm")["calls"] == STEPS


@pytest.mark.slow
def test_inductor_compiles_every_block_of_every_step(monkeypatch):
    """Inductor has no code for the simulated device, so without a GPU this job trains on the CPU."""
    monkeypatch.setattr(gpu, "inner", "inductor")
    if not gpu.IS_REAL:
        monkeypatch.setattr(gpu, "trainer_settings", lambda: {"accelerator": "cpu"})
    model = model_of("llama", num_hidden_layers=LAYERS, initializer_range=0.05)
    compare_with_stock(model, own_loss, dense(), compile=True)
    assert sum(gpu.runs.values()) == LAYERS * (STEPS + 5) and (len(gpu.graphs) == 5 or not IS_NEW_TORCH)
    assert "eagerly" not in feature("compile")["reason"]


def test_fine_tuning_compiles_its_packed_blocks_and_never_waits(monkeypatch):
    monkeypatch.setattr(gpu, "inner", "eager")
    batches = [batch_of(step) for step in range(5)]
    rehearse(model_of("llama"), own_loss, batches, padding=True)
    assert len(hyperacc.report().to_dict()["synchronisations"]) <= (0 if IS_NEW_TORCH else 1)
    assert gpu.runs["training"] == 2 * 5
    assert skipped("ignored_labels") == sum(int((batch["labels"] < 0).sum()) for batch in batches)
    assert skipped("padding") and not feature("padding")["fills"]


def test_a_budget_recomputes_compiled_blocks():
    model = model_of("llama", num_hidden_layers=LAYERS, initializer_range=0.05)
    rehearse(model, own_loss, dense()[:1] * 2, memory_budget_mb=0.7)
    assert 0 < feature("recompute")["blocks"] < LAYERS - 1
    assert gpu.runs["training"] == 2 * LAYERS + feature("recompute")["calls"]


def images(side):
    return [torch.randn(rows, 3, side, side) for rows in (4, 4, 3)]


@pytest.mark.slow
def test_a_resnet_with_a_short_last_batch():
    model = torchvision.models.resnet18().double()  # so that no rounding crosses ReLU's kink
    rehearse(model, lambda m, x: m(x.double()).square().mean(), images(64))
    assert gpu.runs["training"] == 8 * 3


def test_an_opaque_operator_of_ours_is_in_the_graph():
    rehearse(Detector(), lambda m, x: m(x).square().mean(), images(8))
    assert gpu.runs["training"] >= 3
    assert "ms_deform_attn" in feature("compile")["operators"]
    assert any("hyperacc.ms_deform_attn.default" in graph for graph in gpu.graphs)
