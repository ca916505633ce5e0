"""The operators that models call as functions: attention, dropout, and the products within a module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import probe
from hyperacc.hardware.backends import is_plain
from hyperacc.hardware.devices import CPU
from hyperacc.ops.layers.bernoulli import masks
from hyperacc.passes.model.skipping import attention, rowwise
from hyperacc.passes.model.skipping.batch import Context, Site, decided, thread
from hyperacc.passes.model.skipping.plan import Plan
from hyperacc.passes.model.skipping.readback import take_back
from hyperacc.passes.model.skipping.skipper import Layer, Skipper, live_sharing, pass_on, run_layer, slots_in

Stock = Callable[..., Tensor]


def _between_layers(x: Tensor) -> Context | None:
    context = thread.context
    if context is None or not context.is_active or context.in_layer or type(x) is not Tensor:
        return None
    return None if probe.is_running() or compiler.is_running() else context


def linear(stock: Stock, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (context := _between_layers(x)) is None or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return stock(x, weight, bias)
    site = thread.frame.site_of("linear"), weight.shape

    def decide() -> Layer | None:
        axes = slots_in(context, [x]) if type(weight) in (Tensor, nn.Parameter) else 0
        return context.skipper.layer(context, site, [x], axes) if axes else None

    if (layer := decided(context.batch, "linear", decide)) is None:
        return stock(x, weight, bias)
    return run_layer(context, layer, lambda rows: stock(rows, weight, bias), (x,), {})


def dropout(stock: Stock, x: Tensor, p: float, train: bool) -> Tensor:
    """Within a layer, it draws the mask of the padded tensor, so that the random numbers are stock's."""
    if not (train and 0 < p < 1) or type(x) is not Tensor:
        return stock(x, p, train)
    if trace := rowwise.thread.trace:
        return trace.dropout(x)
    context = thread.context
    if context is None or (plan := context.plan) is None or probe.is_running():
        return stock(x, p, train)
    shape = plan.slots, x.numel() // plan.count
    if x.is_cpu:
        wanted = masks.Rows(plan.rows, *shape, are_packed=True)
        return x * masks.dropout_factors(x.new_empty(x.shape), p, torch.default_generator, wanted)
    kept = stock(x.new_ones(shape), p, train).index_select(0, plan.rows) != 0
    return x * kept.view(x.shape) * (1 / (1 - p))


class _Attention(NamedTuple):
    layer: Layer
    #: One of them, if the layer has a plan.
    structure: attention.Structure | None = None
    groups: attention.Groups | None = None


def scaled_dot_product_attention(stock: Stock, *args: Any, **kwargs: Any) -> Tensor:
    if (context := _between_layers(args[0])) is None:
        return stock(*args, **kwargs)
    call, site = attention.Call(*args, **kwargs), thread.frame.site_of("attention")
    found = decided(context.batch, "attention", lambda: _decide(context, site, call))
    if found is None:
        return stock(*args, **kwargs)
    plan, watch = found.layer.plan, found.layer.watch
    if plan and found.structure:
        result = attention.by_our_kernel(call, plan, found.structure.settings)
    elif found.groups:
        result = attention.in_groups(stock, call, found.groups)
    else:
        result = stock(*args, **kwargs)

    def receive(grad: Tensor) -> None:
        if watch:
            watch(None, grad.transpose(1, 2))
        if plan:
            plan.check_masked(grad.transpose(1, 2), 2, found.layer.check)

    if result.requires_grad:
        result.register_hook(functools.partial(pass_on, receive))
    return result


def _decide(context: Context, site: Site, call: attention.Call) -> _Attention | None:
    if not (call.is_regular and is_plain(call[:4])):
        return None
    skipper, batch, rows = context.skipper, context.batch, call.q.transpose(1, 2)
    if not slots_in(context, [rows]):
        return None
    advice = skipper.advise(context, site, rows.shape)
    keep = None if advice.time_major else advice.keep
    sharing = live_sharing(batch, advice, rows, call.p > 0)
    kernel = skipper.report.features["attention"]
    plan = structure = groups = None
    if kernel.enabled and skipper.device.is_host and call.fits_our_kernel:
        if sharing and sharing.everything.shape == rows.shape[:2] and not advice.time_major:
            plan = batch.plan(
                sharing.everything if keep is None else keep, sharing.first_row, False, rows.device
            )
            structure = _structure(context, call, plan)
            copies = (plan.has_true_copies(t.transpose(1, 2), 2) for t in call[:3])
            if not (structure and structure.copies_agree and all(copies)):
                structure = None  # the next layer finds out whether the results differ
        # Spans that follow the mask would round equal sequences differently, and end the sharing.
        elif keep is not None:
            plan = batch.plan(keep, None, False, rows.device)
            structure = _structure(context, call, plan)
        if structure:
            kernel.calls, kernel.backend = kernel.calls + 1, CPU
            kernel.default_reason = "over the positions that are computed"
    elif keep is not None and not (sharing or call.p) and call.k.shape[2] == keep.shape[1]:
        plan = batch.plan(keep, None, False, rows.device)
        groups = _groups(context, site, call, plan)
    layer = skipper.with_plan(batch, site, advice, plan if structure or groups else None, 2)
    return _Attention(layer, structure, groups)


def _for_this_mask(context: Context, call: attention.Call, key: object, make: Callable[[], Any]) -> Any:
    """Every layer of a model usually gets the same mask. Only the latest is held, as some make their own."""
    mask = call.mask
    key = key, call.q.shape, call.k.shape, call.causal, call.scale, mask is None or version_counter(mask)
    recent: list[tuple[Tensor | None, object, Any]] = context.batch.once("masks", list)
    for known, known_key, found in recent:
        if known is mask and known_key == key:
            return found
    recent[:] = *recent[-1:], (mask, key, make())
    return recent[-1][2]


def _structure(context: Context, call: attention.Call, plan: Plan) -> attention.Structure | None:
    return _for_this_mask(context, call, plan, lambda: attention.structure(call, plan))


def _groups(context: Context, site: Site, call: attention.Call, plan: Plan) -> attention.Groups | None:
    """The groups, where the mask hides what they leave out. An accelerator must have shown that before."""
    skipper: Skipper = context.skipper
    masks, step = skipper.masks, context.batch.step
    key = "groups", plan, call.causal
    groups = context.batch.once(key, lambda: attention.groups(plan, call.causal, call.q.device))
    if groups is None or masks is None or masks.hides_keys.get(site) is False:
        return None
    if (mask := call.mask) is None:
        return groups if call.causal else None
    is_trusted = site in masks.hides_keys and not skipper.readback.is_immediate

    def receive(hides: Tensor) -> None:
        masks.hides_keys[site] = bool(hides) and masks.hides_keys.get(site, True)
        if is_trusted and not hides:
            take_back(masks.work, step, "attention could see a position that had been left out")

    hides = _for_this_mask(context, call, key, lambda: attention.hides_the_rest(mask, groups))
    skipper.readback.later(hides, receive)
    return groups if masks.hides_keys.get(site) else None
