"""`matmul`, `conv`, `attention`, `bernoulli` and `batchnorm`: CPU routes in torch's dispatcher."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import nn

from hyperacc.compat import dispatcher
from hyperacc.guard import Policy
from hyperacc.guard.router import Router
from hyperacc.ops import native, probe
from hyperacc.ops.batchnorm import route as batchnorm
from hyperacc.ops.core.route import Route
from hyperacc.ops.layers import attention, bernoulli, conv, matmul
from hyperacc.ops.layers.attention import dropout
from hyperacc.ops.layers.bernoulli import masks
from hyperacc.passes.fuse import Found, Fuse
from hyperacc.passes.model.overrides import Override


class Routes(Fuse):
    routes: ClassVar[Sequence[Route[Any]]]
    sought = "call that a route can serve"
    uses_kernels = False

    def declines(self, target: nn.Module) -> str | None:
        if self.job.device != "cpu":
            return "it applies to CPU training only"
        if not all(dispatcher.operator(route.operator) for route in self.routes):
            return "this torch lacks its operators"
        return None if native.available() else f"it needs the C++ kernels: {native.describe()}"

    def sites(self, model: nn.Module) -> Iterable[Found]:
        return ()

    def own_overrides(self, policy: Policy) -> list[Override]:
        routers = [Router(route, policy) for route in self.routes]
        return [Override(router.route.operator, router, below_autograd=True) for router in routers]


class Matmul(Routes):
    name = "matmul"
    routes = matmul.ROUTES

    def declines(self, target: nn.Module) -> str | None:
        return None if self.job.device == "cpu" else super().declines(target)  # it can do without C++


class Conv(Routes):
    name = "conv"
    routes = conv.ROUTES


class BatchNorm(Routes):
    name = "batchnorm"
    routes = batchnorm.ROUTES


class Attention(Routes):
    name = "attention"
    routes = attention.ROUTES

    def sites(self, model: nn.Module) -> Iterable[Found]:
        return (dropout.SITE,)


class Bernoulli(Routes):
    name = "bernoulli"
    routes = bernoulli.ROUTES

    def declines(self, target: nn.Module) -> str | None:
        if self.report.features["dropout"].status in ("pending", "applied"):
            return "`dropout` draws the masks"
        return super().declines(target) or probe.apart(masks.obstacle)
