"""Finds deformable attention: in mmcv's and Deformable-DETR's extensions, and written with grid_sample."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.guard import Call, Guard, Policy, inspection
from hyperacc.guard.inspection import shallow_copy
from hyperacc.guard.replacement import Output, Tensors
from hyperacc.guard.sites import Args, FunctionSite, Fusion, Kwargs, Site, Unknown, interceptor
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception import bilinear
from hyperacc.ops.perception.deform_attn import ms_deform_attn, prepare, samples
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding

_MMCV = "mmcv._ext"
#: Each level's height and width.
Levels = Tensor | Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Attention(TensorBinding):
    operators = ("ms_deform_attn",)

    def prepare(self, *tensors: Tensor) -> list[Tensor]:
        return prepare(*tensors)

    def sample(self, *tensors: Tensor) -> Tensors:
        value, shapes, _, locations, weights = prepare(*tensors)
        every = max(1, weights.shape[1] // 256)
        locations, weights = locations[:1, ::every], weights[:1, ::every]
        sizes = shapes.flip(-1)[:, None]
        moved = torch.where(bilinear.on_borders(locations, sizes), locations + 0.37 / sizes, locations)
        # What is still on a border, in a 16-bit type, is moved off the map.
        moved = moved.to(locations.dtype)
        moved = moved.masked_fill(bilinear.on_borders(moved, sizes), -3.0)
        return [t.contiguous() for t in (value[:1], *tensors[1:3], moved, weights)]


@dataclass(frozen=True)
class _Compiled(_Attention):
    has_backward = True

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.ms_deform_attn_forward(*tensors, len(tensors[0]))

    def upstream_gradients(self, module: ModuleType, grad: Tensor, *tensors: Tensor) -> Tensors:
        """mmcv's backward fills buffers, and Deformable-DETR's returns its gradients."""
        buffers = [torch.zeros_like(tensors[i]) for i in (0, 3, 4)] if module.__name__ == _MMCV else []
        returned = module.ms_deform_attn_backward(*tensors, grad, *buffers, len(tensors[0]))
        value, *others = buffers or returned
        return value, None, None, *others


def _forward(
    dispatch: Dispatch,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    tensors = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    return dispatch(_Compiled(), *tensors)


def _backward(dispatch: Dispatch, *args: Tensor, im2col_step: int = 0) -> list[Tensor]:
    value, _, _, *others = dispatch.gradients(_Compiled(), args[5], *args[:5])
    return [value, *others]


def _backward_into(dispatch: Dispatch, *args: Tensor, im2col_step: int = 0) -> None:
    for buffer, gradient in zip(args[6:9], _backward(dispatch, *args), strict=True):
        buffer.add_(gradient)


EXTENSIONS = tuple(
    Extension(module, {"ms_deform_attn_forward": _forward, "ms_deform_attn_backward": backward})
    for module, backward in ((_MMCV, _backward_into), ("MultiScaleDeformableAttention", _backward))
)


@dataclass(frozen=True)
class _Sampled(_Attention):
    """Written with grid_sample. Its context is transformers' module, or a function of four arguments."""

    def upstream(self, owner: Any, *tensors: Tensor) -> Output:
        value, shapes, starts, locations, weights = tensors
        if not isinstance(owner, nn.Module):
            return owner(value, shapes, locations, weights)
        forward = shallow_copy(owner).forward
        return forward(value, shapes, shapes.tolist(), starts, locations, weights, len(value))

    def fused(self, _: object, *tensors: Tensor) -> Output:
        return _as_grid_sample(*tensors)


def _as_grid_sample(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """With the dtype that the original has: autocast runs grid_sample in float32."""
    least = torch.float32 if autocast_dtype(value) else weights.dtype
    dtype = torch.promote_types(value.dtype, least)
    return ms_deform_attn(value.to(dtype), shapes, starts, locations, weights)


def _tables(levels: Levels, device: torch.device) -> tuple[Tensor, Tensor]:
    shapes = (
        levels if isinstance(levels, Tensor) else torch.tensor([[h, w] for h, w in levels], device=device)
    )
    sizes = shapes.prod(1)
    return shapes, sizes.cumsum(0) - sizes


@functools.lru_cache(maxsize=64)
def _cached_tables(levels: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        return _tables(levels, device)


def _attend(
    guard: Guard, owner: object, value: Tensor, shapes: Levels, locations: Tensor, weights: Tensor
) -> Tensor | None:
    try:
        sides = shapes.tolist() if isinstance(shapes, Tensor) else shapes
        levels = tuple((int(h), int(w)) for h, w in sides)
        tensors = prepare(value, *_cached_tables(levels, value.device), locations, weights)
    except (AttributeError, TypeError, ValueError):
        guard.leave_alone("calls with other shapes take the original path")
        return None
    return guard.run(_Sampled(), owner, *tensors) if sum(h * w for h, w in levels) == value.shape[1] else None


def _module_traced(module: nn.Module, args: Args, kwargs: Kwargs) -> Tensor | None:
    return _as_grid_sample(*args[:2], *args[3:6]) if len(args) == 7 else None


def _module_called(guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Tensor | None:
    return _attend(guard, module, args[0], args[2], args[4], args[5]) if len(args) == 7 else None


_MODULE = interceptor(_module_called, _module_traced)


def _function_called(
    guard: Guard, original: Callable[..., Tensor], args: Args, kwargs: Kwargs
) -> Tensor | None:
    if kwargs:
        names = list(inspect.signature(original).parameters)[len(args) :]
        args = (*args, *(kwargs[name] for name in names)) if kwargs.keys() == set(names) else ()
    return _attend(guard, original, *args) if len(args) == 4 else None


def _function_traced(args: Args, kwargs: Kwargs) -> Tensor | None:
    if len(args) != 4:
        return None
    value, shapes, locations, weights = args
    return _as_grid_sample(value, *_tables(shapes, value.device), locations, weights)


def _usual_call(owner: object, device: torch.device) -> Call:
    tensors = samples.arguments(Maker(torch.float32, device), [(32, 32), (16, 16)], 2, 1280, 8, 32, 4)
    return Call(_Sampled(), owner, tensors)


def _is_named_so(name: str) -> bool:
    return "deform" in name.lower() and "att" in name.lower()


def find(model: nn.Module, policy: Policy) -> Iterator[Site | FunctionSite | Unknown]:
    for module in model.modules():
        cls = type(module)
        likely = _is_named_so(cls.__name__) and inspection.is_stateless(module)
        if likely and inspection.required_arguments(cls.forward) == 8:
            yield Site(module, _MODULE, functools.partial(_usual_call, module))
    for owner, name, function in inspection.globals_used(model):
        if inspect.isfunction(function) and _is_named_so(name):
            if len(inspect.signature(function).parameters) == 4:
                rehearsal = functools.partial(_usual_call, function)
                yield FunctionSite(owner, name, _function_called, "", rehearsal, _function_traced)
            else:
                yield Unknown(name)


FUSION = Fusion("deformable attention", find)
