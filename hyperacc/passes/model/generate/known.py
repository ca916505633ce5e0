"""Which calls of `generate` are known in full. All others get transformers' own loop."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat import generation
from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.modules import global_hooks, own_hooks
from hyperacc.compat.transformers import collects_outputs, is_own_model
from hyperacc.forward_context import needs_original_ops

#: Their code may run an extra time, and on other rows than stock's.
_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "trl", "kernels", "huggingface_hub", "hyperacc"}
_LIBRARIES |= {"bitsandbytes", *sys.stdlib_module_names} - {"__main__"}
#: Each changes a row of scores by that row's scores alone, so it can be given any rows.
_WARPERS = """
    TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper
    EpsilonLogitsWarper EtaLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization"""
#: These also read the row's tokens, or settings of its own, so they get the whole batch.
_PROCESSORS = """
    RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor SequenceBiasLogitsProcessor NoBadWordsLogitsProcessor
    SuppressTokensLogitsProcessor SuppressTokensAtBeginLogitsProcessor ForcedBOSTokenLogitsProcessor
    ForcedEOSTokenLogitsProcessor ExponentialDecayLengthPenalty"""
#: Calling these too often has no effect.
_PURE_CRITERIA = "MaxLengthCriteria EosTokenCriteria"
_KEYWORDS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
_PLAIN_LAYERS = "DynamicLayer DynamicSlidingWindowLayer"


class Unknown(Exception):
    """Its message follows the word "because"."""


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise Unknown(reason)


def _is_one_of(value: object, names: str) -> bool:
    return type(value).__name__ in names.split() and type(value).__module__.startswith("transformers.")


@dataclass
class Call:
    """One call of transformers' loop. Making it raises `Unknown` unless all of it is known."""

    model: Any
    tokens: Tensor
    processors: Any
    criteria: Any
    config: Any
    #: What the loop would pass to the model.
    arguments: dict[str, Any]
    cache: Any = field(init=False)

    def __post_init__(self) -> None:
        arguments = self.arguments
        self.mask: Tensor | None = arguments.get("attention_mask")
        self.positions: Tensor | None = arguments.get("position_ids")
        self.cache = arguments.get("cache")
        self.keywords: dict[str, Any] = {
            name: arguments[name] for name in ("use_cache", "logits_to_keep") if name in arguments
        }
        self.keywords["return_dict"] = True
        self._check_request()
        self._check_cache()
        self._check_model()
        self.sliding = tuple(self.cache.is_sliding)
        self.only_warps = all(_is_one_of(processor, _WARPERS) for processor in self.processors)
        self.has_pure_criteria = all(_is_one_of(criterion, _PURE_CRITERIA) for criterion in self.criteria)
        #: Otherwise a row that has ended goes on sampling.
        self.pads_ended_rows = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        _require(
            not self.pads_ended_rows or generation.pad_token(self.config) is not None, "it has no pad token"
        )

    def _check_request(self) -> None:
        config, tokens = self.config, self.tokens
        _require(
            not needs_original_ops() and not torch.is_grad_enabled(), "a torch mode or a tracer is watching"
        )
        wanted = config.return_dict_in_generate, config.output_attentions, config.output_hidden_states
        _require(not any(wanted), "more than the tokens is asked for")
        _require(not config.is_assistant and config.prefill_chunk_size is None, "its prefill is special")
        for processor in self.processors:
            _require(
                _is_one_of(processor, _WARPERS + _PROCESSORS), f"{type(processor).__name__} is not known"
            )
        _require(
            type(self.processors).__name__ == "LogitsProcessorList", "its list of processors is not known"
        )
        for name, value in self.arguments.items():
            _require(
                name in _KEYWORDS or (value is None and name != "cache"), f"it passes {name} to the model"
            )
        given = [x for x in (tokens, self.mask, self.positions) if x is not None]
        is_plain = all(type(x) is Tensor and x.dim() == 2 and x.shape[1] == tokens.shape[1] for x in given)
        is_plain = is_plain and "attention_mask" in self.arguments and tokens.numel() > 0
        _require(
            is_plain and len(tokens if self.mask is None else self.mask) == len(tokens),
            "its prompts are unusual",
        )
        _require(all(x.device == self.model.device for x in given), "its prompts are on another device")
        _require(self.criteria.max_length is not None, "it has no greatest length")

    def _check_cache(self) -> None:
        _require(self.arguments.get("use_cache"), "use_cache is off")
        is_plain = _is_one_of(self.cache, "DynamicCache") and not self.cache.offloading and self.cache.layers
        is_plain = is_plain and all(_is_one_of(layer, _PLAIN_LAYERS) for layer in self.cache.layers)
        _require(is_plain and not generation.is_users_cache(self.cache), "its cache is not the default one")
        windows = [layer.sliding_window for layer in self.cache.layers if layer.is_sliding]
        _require(
            all(self.criteria.max_length <= window for window in windows), "it may outgrow a sliding window"
        )

    def _check_model(self) -> None:
        model = self.model
        _require(
            is_own_model(model) and not model.config.is_encoder_decoder, "the model is not a known decoder"
        )
        if changed := generation.changed_method(model):
            raise Unknown(f"the model has its own {changed}")
        _require(not global_hooks(), "all modules are hooked")
        #: The modules whose only hooks do nothing without gradients.
        self.idle_hooks: list[nn.Module] = []
        for module in model.modules():
            if hooks := [hook for hook in own_hooks(module) if not collects_outputs(hook)]:
                _require(all(map(generation.is_idle_hook, hooks)), "a module is hooked")
                self.idle_hooks.append(module)
            _require(not compiler.is_compiled(module), "the model is compiled")
            # Such frequencies follow the longest row of the batch, and are kept from call to call.
            rope = str(vars(module).get("rope_type"))
            _require(
                "dynamic" not in rope and "longrope" not in rope, "its rotary embedding changes with length"
            )


def foreign_code(codes: Iterable[CodeType]) -> str | None:
    """The name of a function among these that belongs to none of the known libraries."""
    for code in set(codes):
        home = getattr(inspect.getmodule(code), "__name__", "")
        is_generated = not home and code.co_name.startswith("__")  # as by `dataclass`
        is_pythons = code.co_filename.startswith("<frozen ")
        if not (is_generated or is_pythons or home.partition(".")[0] in _LIBRARIES):
            return f"{home}.{code.co_name}".lstrip(".")
    return None
