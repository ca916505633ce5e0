"""The focal losses of mmcv, mmdet and torchvision."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from hyperacc.guard import Guard, Policy, inspection
from hyperacc.guard.replacement import Output, Replacement, Tensors, leading_index
from hyperacc.guard.sites import Args, FunctionSite, Fusion, Kwargs
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.perception import focal_loss
from hyperacc.ops.perception.extension import Binding, Dispatch, Extension, UseOriginal

_MMCV, _TORCHVISION = "mmcv._ext", "torchvision.ops.focal_loss"
#: Beyond this, the originals lose 1 - p to rounding, and our exact results would seem to disagree.
_SATURATION = 4.0


@dataclass(frozen=True)
class _Focal(Binding[Tensor, Tensor, Tensor | None]):
    """mmcv's losses before their reduction, from logits, classes and perhaps weights."""

    operators = ("focal_loss",)
    constant = (2,)
    has_backward = True
    widens = True

    gamma: float
    alpha: float
    softmax: bool

    def prepare(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Any, ...]:
        return logits, target, weight, self.gamma, self.alpha, self.softmax

    def _call(
        self, direction: str, logits: Tensor, target: Tensor, weight: Tensor | None, *buffers: Tensor
    ) -> Tensor:
        form, given = ("softmax", logits.softmax(1)) if self.softmax else ("sigmoid", logits)
        function = getattr(sys.modules[_MMCV], f"{form}_focal_loss_{direction}")
        weight = logits.new_empty(0) if weight is None else weight.to(logits.dtype)
        function(given, target, weight, *buffers, self.gamma, self.alpha)
        return buffers[-1]

    def upstream(self, module: ModuleType, logits: Tensor, target: Tensor, weight: Tensor | None) -> Output:
        losses = logits.new_zeros(logits.shape[: 1 if self.softmax else 2])
        return self._call("forward", logits, target, weight, losses)

    def upstream_gradients(
        self, module: ModuleType, grad: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None
    ) -> Tensors:
        scratch = [logits.new_zeros(len(logits))] if self.softmax else []
        buffers = [*scratch, logits.new_zeros(logits.shape)]
        return (
            self._call("backward", logits, target, weight, *buffers) * grad.view(len(logits), -1),
            None,
            None,
        )

    def sample(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensors:
        rows = leading_index(logits)
        # Upstream reads out of bounds for other classes.
        classes = target[rows].clamp(0, logits.shape[1] - 1)
        return logits[rows].clamp(-_SATURATION, _SATURATION).contiguous(), classes, weight


def _weights(weight: Tensor | None) -> Tensor | None:
    return weight.detach() if weight is not None and weight.numel() else None


def _extension_tensors(
    softmax: bool, input: Tensor, target: Tensor, weight: Tensor, gamma: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The extension's softmax functions are given probabilities."""
    focal_loss.check(input, target, gamma, _weights(weight), "none")
    logits = input.float().clamp(min=torch.finfo(torch.float32).tiny).log() if softmax else input
    return logits, target, _weights(weight)


def _extension_forward(
    softmax: bool,
    dispatch: Dispatch,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    output: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    tensors = _extension_tensors(softmax, input, target, weight, gamma)
    output.copy_(dispatch(_Focal(gamma, alpha, softmax), *tensors))


def _extension_backward(
    softmax: bool,
    dispatch: Dispatch,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    tensors = _extension_tensors(softmax, input, target, weight, gamma)
    ones = torch.ones(input.shape[: 1 if softmax else 2], dtype=torch.float32, device=input.device)
    grad_input.copy_(dispatch.gradients(_Focal(gamma, alpha, softmax), ones, *tensors)[0])


def _softmax_backward(
    dispatch: Dispatch, input: Tensor, target: Tensor, weight: Tensor, buff: Tensor, *args: Any, **kwargs: Any
) -> None:
    """Has a scratch buffer, which is not needed."""
    _extension_backward(True, dispatch, input, target, weight, *args, **kwargs)


# mmcv's autograd Functions are patched too: they hold the softmax, the sums in 16 bits, and the
# multiplication along the wrong axis for reduction="none".


def _function_forward(
    softmax: bool,
    dispatch: Dispatch,
    ctx: Any,
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    focal_loss.check(input, target, gamma, weight, reduction)
    binding, tensors = _Focal(float(gamma), float(alpha), softmax), (input, target, _weights(weight))
    losses = dispatch(binding, *tensors)
    ctx.save_for_backward(*tensors)
    ctx.hyperacc = binding, losses.shape, losses.dtype, max(1, len(input)) if reduction == "mean" else 1
    return focal_loss.reduced(losses, reduction).to(input.dtype)


def _function_backward(dispatch: Dispatch, ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    if not hasattr(ctx, "hyperacc"):
        raise UseOriginal
    binding, shape, dtype, divisor = ctx.hyperacc
    grad = (grad_output.to(dtype) / divisor).expand(shape)
    return binding.gradients(grad, *ctx.saved_tensors)[0], *[None] * 5


def _with_negative_labels(
    forward: Callable[..., Tensor], loss: Any, pred: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """On a GPU, mmdet's loss calls mmcv's kernel, for which a negative label is background.

    On CPU it calls `one_hot`, which rejects such a label, as it does everywhere for `activated` predictions.
    """
    has_classes = pred.dim() == 2 and target.dim() == 1 and target.dtype == torch.int64
    if pred.is_cpu and has_classes and not getattr(loss, "activated", False):
        target = target.masked_fill(target < 0, pred.shape[1])
    return forward(loss, pred, target, *args, **kwargs)


EXTENSIONS = (
    Extension(
        _MMCV,
        {
            "sigmoid_focal_loss_forward": functools.partial(_extension_forward, False),
            "softmax_focal_loss_forward": functools.partial(_extension_forward, True),
            "sigmoid_focal_loss_backward": functools.partial(_extension_backward, False),
            "softmax_focal_loss_backward": _softmax_backward,
        },
    ),
    Extension(
        "mmcv.ops.focal_loss",
        {
            "SigmoidFocalLossFunction.forward": functools.partial(_function_forward, False),
            "SoftmaxFocalLossFunction.forward": functools.partial(_function_forward, True),
            "SigmoidFocalLossFunction.backward": _function_backward,
            "SoftmaxFocalLossFunction.backward": _function_backward,
        },
    ),
    Extension("mmdet.models.losses.focal_loss", {}, repairs={"FocalLoss.forward": _with_negative_labels}),
)


@dataclass(frozen=True)
class _Torchvision(Replacement[Callable[..., Tensor], Unpack[tuple[Tensor, ...]]]):
    """Its context is the original function."""

    operators = ("focal_loss",)
    constant = (1,)

    alpha: float
    gamma: float
    reduction: str

    def original(self, function: Callable[..., Tensor], *tensors: Tensor) -> Output:
        return function(*tensors, self.alpha, self.gamma, self.reduction)

    def fused(self, _: object, *tensors: Tensor) -> Output:
        x, y = tensors
        losses = focal_loss.operator(x.reshape(1, -1), y.reshape(1, -1), None, self.gamma, self.alpha, False)
        result = losses.view(x.shape) if self.reduction == "none" else getattr(losses, self.reduction)()
        return result if autocast_dtype(x) else result.to(torch.promote_types(x.dtype, y.dtype))

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return tuple(t.dtype for t in tensors)

    def backend(self, *tensors: Tensor) -> str | None:
        return super().backend(*tensors) if all(t.is_floating_point() for t in tensors) else None

    def sample(self, *tensors: Tensor) -> Tensors:
        part = leading_index(tensors[0], keep=0, elements=4096)
        return tensors[0][part].clamp(-_SATURATION, _SATURATION), tensors[1][part]


def _torchvision_called(
    guard: Guard, original: Callable[..., Tensor], args: Args, kwargs: Kwargs
) -> Tensor | None:
    given = {"alpha": 0.25, "gamma": 2, "reduction": "none"}
    given |= dict(zip(("inputs", "targets", *given), args, strict=False)) | kwargs
    x, y, alpha, gamma = (given.get(name) for name in ("inputs", "targets", "alpha", "gamma"))
    if not (len(given) == 5 and isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape):
        return None
    if not (isinstance(alpha, int | float) and isinstance(gamma, int | float)) or y.requires_grad:
        guard.leave_alone("losses with learned targets or settings take the original path")
        return None
    if not ((0 <= alpha <= 1 or alpha == -1) and gamma >= 0 and given["reduction"] in focal_loss.REDUCTIONS):
        return None
    return guard.run(_Torchvision(float(alpha), float(gamma), str(given["reduction"])), original, x, y)


def _is_torchvisions(value: object) -> bool:
    return inspect.isfunction(value) and (value.__module__, value.__name__) == (
        _TORCHVISION,
        "sigmoid_focal_loss",
    )


def find(model: nn.Module, policy: Policy) -> Iterator[FunctionSite]:
    """Where the model's code refers to torchvision's loss, or with the feature on, where any code does."""
    if _TORCHVISION not in sys.modules:
        return
    everywhere = not policy.auto
    places = [
        (owner, name) for owner, name, value in inspection.globals_used(model) if _is_torchvisions(value)
    ]
    if everywhere or any(
        inspection.mentions(m, "sigmoid_focal_loss") for m in {type(m): m for m in model.modules()}.values()
    ):
        modules = list(sys.modules.values()) if everywhere else [sys.modules["torchvision.ops"]]
        spaces = ((module, vars(module)) for module in modules if inspect.ismodule(module))
        places += [
            (m, "sigmoid_focal_loss")
            for m, space in spaces
            if _is_torchvisions(space.get("sigmoid_focal_loss"))
        ]
    for owner, name in dict.fromkeys(places):
        yield FunctionSite(owner, name, _torchvision_called, "torchvision's sigmoid_focal_loss")


FUSION = Fusion("use of torchvision's focal loss", find)
