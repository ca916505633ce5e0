"""The private names behind transformers' `generate`."""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hyperacc.compat import Private
from hyperacc.runtime.imports import module_name

_HOME = "transformers.generation.utils"
#: The releases whose loop ours has been compared with.
KNOWN_RELEASES = ("5.27",)


def _name(path: str) -> Private:
    return Private(_HOME, path, "generate", since=KNOWN_RELEASES[0])


#: Greedy search and sampling.
LOOP = _name("GenerationMixin._sample")
_PREFILL = _name("GenerationMixin._prefill")
_UPDATE = _name("GenerationMixin._update_model_kwargs_for_generation")
_GOES_ON = _name("GenerationMixin._has_unfinished_sequences")
_PAD_TOKEN = _name("GenerationMixin._pad_token_tensor")
_IS_USERS = _name("GenerationMixin._is_user_defined")
_FORWARD_HOOKS = Private("torch.nn", "Module._forward_hooks", "generate").name
_PREPARE = "prepare_inputs_for_generation"


def can_generate(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get(_HOME), "GenerationMixin", ()))


def unknown_release() -> str | None:
    release = ".".join(sys.modules["transformers"].__version__.split(".")[:2])
    return None if release in KNOWN_RELEASES else f"the loop of transformers {release} is not known"


def changed_method(model: Any) -> str | None:
    """A method of the loop that is not transformers' general one."""
    for name in (LOOP.name, _PREFILL.name, _UPDATE.name, _GOES_ON.name, _PREPARE):
        method = getattr(model, name)
        owner = getattr(method, "__self__", None)
        # PEFT passes the call on, unless it adds a prompt.
        if name == _PREPARE and owner is not model and module_name(method) == "peft.peft_model":
            config = owner.active_peft_config  # type: ignore[union-attr]
            if config.is_prompt_learning or config.peft_type == "POLY":
                return name
            method = owner.base_model_prepare_inputs_for_generation  # type: ignore[union-attr]
        if not _is_transformers(getattr(method, "__func__", None)):
            return name
    return None


def _is_transformers(function: Any) -> bool:
    """By its code, since a patch may have copied the name. It may lie within decorators of ours or theirs."""
    while inspect.isfunction(function):
        home = getattr(inspect.getmodule(function.__code__), "__name__", "")
        if home == _HOME or not home.startswith(("transformers.utils.", "hyperacc.")):
            return home == _HOME
        function = getattr(function, "__wrapped__", None)
    return False


def prefill(model: Any, tokens: Any, config: Any, arguments: dict[str, Any]) -> Any:
    return _PREFILL.of(model)(tokens, config, arguments)


def pad_token(config: Any) -> Any:
    return _PAD_TOKEN.of(config)


def is_users_cache(cache: object) -> bool:
    return _IS_USERS.of(cache, False)


def is_idle_hook(hook: object) -> bool:
    """True for the hook that makes embeddings require a gradient. Each enabling of checkpoints adds one."""
    name = getattr(hook, "__name__", "")
    return name == "make_inputs_require_grads" and module_name(hook) == "transformers.modeling_utils"


@contextlib.contextmanager
def without_hooks(modules: Sequence[Any]) -> Iterator[None]:
    """Hides their forward hooks."""
    tables = [vars(module)[_FORWARD_HOOKS] for module in modules]
    for module in modules:
        vars(module)[_FORWARD_HOOKS] = collections.OrderedDict()
    try:
        yield
    finally:
        for module, table in zip(modules, tables, strict=True):
            vars(module)[_FORWARD_HOOKS] = table
