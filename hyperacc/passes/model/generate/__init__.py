"""`generate`: a faster loop behind transformers' `generate`, with stock's tokens and random numbers.

`known.py` says which calls it takes, `decoder.py` captures the model's step, and `loop.py` runs it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hyperacc import compat
from hyperacc.compat import generation
from hyperacc.hardware.devices import CPU, adapter
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.generate.decoder import Decoder, Disagrees
from hyperacc.passes.model.generate.known import Call, Unknown
from hyperacc.passes.model.generate.loop import Loop
from hyperacc.runtime import interception
from hyperacc.runtime.weak import WeakIdDict

#: Tracing takes a third of a second for each layer. With more than these, a single call would not repay it.
_FEW_LAYERS = 8


class Generate(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if not any(map(generation.can_generate, target.modules())):
            return "the model has no `generate` of transformers'"
        if self.device.dispatch_key is None:
            return f"it is not known to be right on {self.device.kind}"
        return generation.unknown_release() or compat.missing("capture")

    def apply(self, target: nn.Module) -> None:
        name = generation.LOOP.name
        models = [
            m for m in target.modules() if generation.can_generate(m) and interception.can_intercept(m, name)
        ]
        models = [model for model in models if not interception.is_intercepted(model, self.name, name)]
        if not models:
            raise Declined("the model's `generate` is patched by other code")
        for model in models:
            interception.intercept(model, name, self.name, self._sample, self.edits)
        #: None for a model that has generated only once.
        self._decoders: WeakIdDict[nn.Module, Decoder | None] = WeakIdDict()
        self.outcome.waiting = self.outcome.watching = True
        self.outcome.default_reason = "the job has not called `generate`"

    def after_step(self) -> None:
        self.outcome.waiting = False

    def _sample(self, stock: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.outcome.waiting = False
        try:
            loop = self._loop(model, *args, **kwargs)
        except Unknown as reason:
            tell = self.fault if isinstance(reason, Disagrees) else self.outcome.note
            tell(f"stock's loop ran, because {reason}")
            loop = None
        if loop is None:
            return stock(model, *args, **kwargs)
        tokens = loop.run()
        self.outcome.calls += 1
        self.outcome.count_rows(loop.offered, max(0, loop.offered - loop.computed))
        return tokens

    def _loop(
        self,
        model: nn.Module,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: object = None,
        **arguments: Any,
    ) -> Loop | None:
        if synced_gpus or streamer is not None:
            raise Unknown("it has `synced_gpus`" if synced_gpus else "it has a streamer")
        call = Call(model, input_ids, logits_processor, stopping_criteria, generation_config, arguments)
        if self.auto and len(call.sliding) > _FEW_LAYERS and model not in self._decoders:
            self._decoders[model] = None
            self.outcome.default_reason = "it acts from the second call of `generate`"
            return None
        device = adapter(input_ids.device)
        decoder = self._decoders[model] = self._decoders.get(model) or Decoder(device, self.outcome.note)
        step = decoder.prepare(call)
        self.outcome.backend = CPU if step.has_kernels else None
        self.outcome.default_reason = "a decoding step is one graph"
        if step.couples_rows:
            self.outcome.note(f"every row is computed, because {step.couples_rows}")
        return Loop(call, decoder, step, device)


PASS = Generate
