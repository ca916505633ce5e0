"""Real models train through the deformable attention kernel."""

import copy

import pytest
import torch

import hyperacc
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.deform_attn.samples import arguments
from tests.helpers import agree, assert_matches, feature, observe, only, ran, with_twin

transformers = pytest.importorskip("transformers")
pytest.importorskip("scipy")

PIXELS = torch.randn(2, 3, 96, 64, generator=torch.Generator().manual_seed(3))
BOXES = [
    {
        "class_labels": torch.tensor([0, 1]),
        "boxes": torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.6, 0.6, 0.3, 0.2]]),
    }
] * 2
SIZES = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 6, "num_labels": 3}


def backbone(config="ResNetConfig", first=2):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic"}
    return getattr(transformers, config)(**sizes, out_features=[f"stage{i}" for i in range(first, 5)])


def deformable_detr():
    stock = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone(), d_model=64, encoder_ffn_dim=32, decoder_ffn_dim=32, **SIZES, **stock
    )
    return transformers.DeformableDetrForObjectDetection(config), lambda m: m(PIXELS, labels=BOXES).loss


def rt_detr(prefix="RTDetr"):
    config = getattr(transformers, f"{prefix}Config")(
        backbone_config=backbone("RTDetrResNetConfig"),
        encoder_in_channels=[16, 16, 32],
        decoder_in_channels=[32] * 3,
        **dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        num_denoising=4,
        **SIZES,
    )
    return getattr(transformers, f"{prefix}ForObjectDetection")(
        config
    ), lambda m: m(PIXELS, labels=BOXES).loss


def mask2former():
    widths = ["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"]
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone(first=1), **dict.fromkeys(widths, 64), train_num_points=64, **SIZES
    )
    labels = {"mask_labels": [(PIXELS[0, :2] > 0).float()] * 2, "class_labels": [torch.tensor([0, 1])] * 2}
    return transformers.Mask2FormerForUniversalSegmentation(config), lambda m: m(PIXELS, **labels).loss


@pytest.mark.parametrize("build", [deformable_detr, rt_detr, mask2former])
def test_losses_and_gradients_match_from_the_first_step(build):
    """At first every sample lies exactly on a pixel, where rounding decides the gradient."""
    model, loss = build()
    model, stock = with_twin(model, deform_attn=True)
    for _ in range(2):
        assert_matches(model, stock, loss, 1e-3)
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
                if theirs.grad is not None:
                    ours.copy_(theirs.sub_(theirs.grad.clamp(-1, 1), alpha=1e-2))
    assert ran("deform_attn")


def test_under_autocast_and_in_bfloat16():
    model, loss = deformable_detr()
    model, stock = with_twin(model, deform_attn=True)
    losses = [observe(m, torch.autocast("cpu")(loss))[0] for m in (model, stock)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.02)
    calls = feature("deform_attn")["calls"]
    assert model.bfloat16()(PIXELS.bfloat16()).logits.dtype == torch.bfloat16
    assert ran("deform_attn") and feature("deform_attn")["calls"] == 2 * calls


def test_the_variant_with_points_per_level_is_left_alone():
    only(rt_detr("RTDetrV2")[0], deform_attn=True, strict=False)
    assert "multi_scale_deformable_attention_v2 (unknown variant)" in feature("deform_attn")["reason"]


@pytest.mark.parametrize("build", [deformable_detr, mask2former])
def test_the_kernel_stays_under_compile_and_adds_no_graph(build, fresh_compiler):
    stock, _ = build()
    graphs = []

    def backend(graph, _):
        graphs.append(str(graph.graph))
        return graph

    def layer_of(model):
        return next(m for m in model.modules() if type(m).__name__.endswith("MultiscaleDeformableAttention"))

    calls = []
    hook = layer_of(stock.eval()).register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    )
    stock(PIXELS), hook.remove()
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, calls[0])
    torch.compile(layer_of(stock), backend=backend)(*args, **kwargs)
    before = len(graphs)
    torch.compiler.reset()
    layer = copy.deepcopy(layer_of(stock))
    hyperacc.optimize(layer, all=False, deform_attn=True, compile=True, compile_backend="eager")
    assert_matches(
        torch.compile(layer, backend=backend), layer_of(stock), lambda m: m(*args, **kwargs)[0], 1e-4
    )
    assert any("hyperacc.ms_deform_attn" in graph for graph in graphs[before:])
    assert len(graphs) <= 2 * before


def test_mmcvs_module_and_function(mmcv_ops):
    from mmcv.ops import multi_scale_deform_attn as home

    tensors = arguments(Maker(torch.float32), [(5, 4), (2, 3)], 3, 7, 2, 8, 4)
    agree(
        lambda *t: home.MultiScaleDeformableAttnFunction.apply(
            *t, 2
        ),  # upstream refuses 3 items in steps of 2
        lambda value, shapes, _, *rest: home.multi_scale_deformable_attn_pytorch(value, shapes, *rest),
        *tensors,
    )
    assert ran("deform_attn") and feature("deform_attn")["calls"] == 1
    module = mmcv_ops.MultiScaleDeformableAttention(16, 2, 2, dropout=0.0, batch_first=True)
    inputs = {
        "query": torch.randn(3, 7, 16),
        "value": torch.randn(3, 26, 16),
        "reference_points": torch.rand(3, 7, 2, 2),
    }
    model, stock = with_twin(module, deform_attn=True)
    assert_matches(
        model, stock, lambda m: m(**inputs, spatial_shapes=tensors[1], level_start_index=tensors[2])
    )
    assert feature("deform_attn")["calls"] == 2
