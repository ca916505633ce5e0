"""Puts hyperacc's own `Cuda` adapter on the device, and stands in for what only a GPU can do.

`hyperacc bench --baseline` applies this to earlier releases too, so it touches only long-standing names.
"""

import functools
import sys
import types

import torch

from hyperacc.guard import selftest, timing
from hyperacc.hardware import devices

from . import runtime
from .library import KIND, host_views, kernel


class Simulated(devices.Cuda):
    dispatch_key = "PrivateUse1"


class _Torch(types.ModuleType):
    """torch as the adapters see it, with the device's runtime as `torch.cuda`."""

    cuda = runtime

    def __getattr__(self, name):
        return getattr(torch, name)


def register():
    assert "hyperacc.ops.core.operator" not in sys.modules, "hyperacc's operators were registered too early"
    devices.torch = _Torch("torch")
    devices.ADAPTERS[KIND] = Simulated
    del devices.ADAPTERS["cuda"]
    # A kernel's time here says nothing about a GPU's, so every replacement counts as the faster.
    timing.time_share = timing.step_share = lambda *_: 0.5
    # The self-test runs Triton's code in a new process, which has neither that code nor the device.
    selftest._test = lambda names, *_: dict.fromkeys(names)
    if devices.has_triton():
        _stand_in_for_triton()


def _stand_in_for_triton():
    from hyperacc.ops.core import launch, operator

    run, launcher = launch.run, functools.cache(_Launcher)
    launch.run = lambda jitted, *arguments, **constants: run(launcher(jitted.fn), *arguments, **constants)
    operator.Operator._gpu = property(functools.cache(_kernels_of))


class _Launcher:
    """Does the host's part of a Triton launch: it binds and checks the arguments. It computes nothing."""

    def __init__(self, function):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend
        from triton.runtime.jit import JITFunction, create_function_from_signature

        jitted, backend = JITFunction(function), make_backend(GPUTarget("cuda", 90, 32))
        self._name = f"triton:{function.__module__.split('.')[-2]}.{function.__name__}"
        self._bind = create_function_from_signature(jitted.signature, jitted.params, backend)

    def __getitem__(self, grid):
        return functools.partial(self._launch, grid)

    def _launch(self, grid, *arguments, **constants):
        self._bind(*arguments, **constants)
        with kernel(self._name):
            current = torch.device(KIND, runtime.current_device())
            found = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
            if found != {current}:
                raise ValueError(f"{self._name} was launched on {current} with tensors on {found}")
            if grid[0] >= 2**31 or any(size >= 2**16 for size in grid[1:]):
                raise ValueError(f"{self._name} was launched on a grid of {grid}, which CUDA refuses")


def _kernels_of(operator):
    """The Python of the operator's Triton module runs as on a GPU. Its C++ kernel then writes the values."""
    gpu = operator.module("gpu")
    if gpu.forward is operator.cpu.forward:
        return gpu  # a loop around other operators' kernels, which write the values

    def forward(outputs, *arguments):
        gpu.forward(outputs, *arguments)
        with kernel(), torch.no_grad():
            operator.cpu.forward(*host_views((outputs, *arguments)))

    def backward(*arguments, **keywords):
        results = gpu.backward(*arguments, **keywords)
        with kernel(), torch.no_grad():
            values = operator.cpu.backward(*host_views(arguments), **keywords)
            for result, value in zip(host_views(results), values, strict=False):
                if result is not None and value is not None:
                    result.copy_(value)
        return results

    return types.SimpleNamespace(forward=forward, backward=backward)
