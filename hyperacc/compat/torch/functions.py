"""Where a function comes from, and which of torch's show their tensors to a function mode."""

from pathlib import Path
from types import BuiltinFunctionType, FunctionType

from torch import Tensor

from hyperacc.compat import Private

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]

# These private names are only compared with, so a function that has moved counts as unknown.
#: Their functions go to the mode themselves, or only call others that do.
_PYTHON_HOMES = frozenset({"torch.nn.functional", "torch.functional", repr(Private("torch", "_tensor"))})
_COMPILED_HOMES = frozenset(
    repr(Private("torch._C", name)) for name in ("_nn", "_linalg", "_fft", "_special")
)
#: torch's other public methods all go to the mode, which a test checks.
_UNSEEN_METHODS = frozenset({"as_subclass", "set_"})

#: Where `torch.nn.functional` finds its compiled functions. A captured graph calls them there.
NATIVE = Private("torch._C", "_nn").get()
#: The name of torch's product with a matrix for each group of rows.
GROUPED_PRODUCT = Private("torch", "_grouped_mm", since="2.8")
_QUALIFIED = Private("torch._ops", "OpOverloadPacket._qualified_op_name")

#: Our replacements, and the decorator that hides a function such as `checkpoint` from the compiler.
FORWARDING_HOMES = ("hyperacc", repr(Private("torch", "_compile")))

#: Helpers of models that do nothing with a tensor, or hand it only to a function that they are given.
HARMLESS_HELPERS = frozenset(
    {
        repr(Private("torch", "_assert")),
        repr(Private("torch._jit_internal", "is_scripting")),
        "torch.compiler.is_compiling",
        repr(Private("torch.jit._trace", "is_tracing")),
        "torch.jit.annotate",
        "torch.is_tensor",
        "torch.is_grad_enabled",
        "torch.is_autocast_enabled",
        "torch.nn.modules.module." + Private("torch.nn", "Module._wrapped_call_impl").name,
        "torch.utils.checkpoint.checkpoint",
        "torch.utils.checkpoint.checkpoint_sequential",
        repr(Private("torchvision.utils", "_log_api_usage_once")),
    }
)


def home(function: FunctionType | BuiltinFunctionType) -> str:
    """The module whose code runs. A decorator's `__module__` would name that of the function within."""
    if isinstance(function, BuiltinFunctionType):
        return function.__module__ or ""
    # Our replacement of a method has the globals of the original.
    is_ours = function.__code__.co_filename.startswith(_PACKAGE)
    return "hyperacc" if is_ours else function.__globals__.get("__name__", "")


def bypasses_modes(attribute: str) -> bool:
    """True for the attributes that lead to an object's insides, or to a tensor's memory unseen by a mode."""
    is_private = attribute.startswith("__") or (attribute.startswith("_") and hasattr(Tensor, attribute))
    return attribute in _UNSEEN_METHODS or (is_private and attribute != "__name__")


def is_seen_by_modes(function: FunctionType | BuiltinFunctionType) -> bool:
    """True for torch's operators, in the forms that `torch`, `torch.nn.functional` and `Tensor` offer."""
    if isinstance(function, FunctionType):
        return home(function) in _PYTHON_HOMES
    is_operator = function.__qualname__.startswith("_VariableFunctionsClass.")
    return (is_operator or home(function) in _COMPILED_HOMES) and not function.__name__.startswith("_")


def registered_name(function: object) -> str | None:
    """Such as "aten::alias", for an operator of `torch.ops` or one of its overloads."""
    return _QUALIFIED.of(getattr(function, "overloadpacket", function))
