"""Code that no torch mode sees gets stock's layout by every road, and usual models keep channels_last."""

import collections
import contextlib
import copy
import functools
import gc
import operator
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import to_dlpack

from hyperacc.compat.torch import functions, tensors
from tests.helpers import assert_matches, feature, images, only, slow, with_twin
from tests.passes.test_channels_last import Net, used

pytestmark = pytest.mark.skipif(not tensors.can_count_references(), reason="this torch is too old")


def compiled_strides(x):
    """`to_dlpack` is compiled code that takes a tensor's memory without asking any mode, as extensions do."""
    return x * torch.from_dlpack(to_dlpack(x)).stride(1)


def in_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * x.stride(1)))
    thread.start(), thread.join()
    return results[0]


def decorated(function):
    return functools.wraps(function)(lambda x: function(compiled_strides(x)))


def imports(x):
    from tests.passes.test_channels_last_audit import compiled_strides

    return compiled_strides(x)


class Slotted:
    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function


class Indexed:
    def __getitem__(self, x):
        return compiled_strides(x)


class Constructed:
    def __init__(self, x):
        self.result = compiled_strides(x)


class Dynamic(nn.Module):
    def __getattr__(self, name):
        return compiled_strides if name == "late" else super().__getattr__(name)

    def forward(self, x):
        return self.late(x)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return compiled_strides(x)


def through(holder, call):
    return lambda x: call(holder, x)


def with_attribute(holder):
    holder.function = compiled_strides
    return through(holder, lambda h, x: h.function(x))


def hooked():
    layer = nn.ReLU()
    layer.register_forward_pre_hook(lambda _, inputs: compiled_strides(*inputs))
    return layer


def by_stride(x):
    return x * x.stride(1)


ROADS = {
    "a name": lambda: compiled_strides,
    "an iterator": lambda: through(iter(lambda: compiled_strides, None), lambda h, x: next(h)(x)),
    "a deque": lambda: through(collections.deque([compiled_strides]), lambda h, x: h[0](x)),
    "a long list": lambda: through([abs] * 500 + [compiled_strides], lambda h, x: h[-1](x)),
    "a dict": lambda: through({"a": compiled_strides}, lambda h, x: h["a"](x)),
    "a weak reference": lambda: through(weakref.ref(compiled_strides), lambda h, x: h()(x)),
    "a slot": lambda: through(Slotted(compiled_strides), lambda h, x: h.function(x)),
    "a namespace": lambda: with_attribute(types.SimpleNamespace()),
    "a Python module": lambda: with_attribute(types.ModuleType("plugin")),
    "a tensor's attribute": lambda: with_attribute(torch.ones(1)),
    "a function's attribute": lambda: with_attribute(lambda: None),
    "a computed name": lambda: through(
        Slotted(compiled_strides), lambda h, x: getattr(h, "FUNCTION".lower())(x)
    ),
    "an optional name": lambda: through(
        types.SimpleNamespace(f=compiled_strides), lambda h, x: getattr(h, "f", None)(x)
    ),
    "attrgetter": lambda: through(
        types.SimpleNamespace(f=compiled_strides), lambda h, x: operator.attrgetter("f")(h)(x)
    ),
    "globals": lambda: lambda x: globals()["compiled_strides"](x),
    "sys.modules": lambda: lambda x: sys.modules[__name__].compiled_strides(x),
    "a default": lambda: lambda x, function=compiled_strides: function(x),
    "a partial": lambda: functools.partial(compiled_strides),
    "a decorator": lambda: decorated(torch.relu),
    "an import": lambda: imports,
    "an operator": lambda: through(Indexed(), lambda h, x: h[x]),
    "a constructor": lambda: lambda x: Constructed(x).result,
    "__getattr__": Dynamic,
    "a hook": hooked,
    "a custom function": lambda: Custom.apply,
    "a thread": lambda: in_a_thread,
    "an alias": lambda: lambda x: by_stride(torch.Tensor(x)),
    "as_subclass": lambda: lambda x: by_stride(x.as_subclass(x.__class__)),
    "set_": lambda: lambda x: by_stride(torch.empty(0).set_(x)),
    "vmap": lambda: torch.vmap(lambda t: t.view(-1)),
    "TorchScript": lambda: torch.jit.script(by_stride),
    "the compiler": lambda: torch.compile(by_stride, backend="eager"),
}


@pytest.mark.parametrize("road", ROADS)
def test_unseen_code_gets_stocks_layout_also_when_it_comes_late(road, request):
    if road == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if road == "the compiler":
        request.getfixturevalue("fresh_compiler")
    model, stock = with_twin(Net().eval(), channels_last=True)
    x = images()[0]
    with torch.no_grad():
        model(x)
        assert used() == 2
        model.between = stock.between = ROADS[road]()
        torch.testing.assert_close(model(x), stock(x), rtol=1e-4, atol=1e-4)
    assert "not across Net" in feature("channels_last")["reason"]


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "relu"), (torch.Tensor, "relu_"), (torch.Tensor, "__neg__"), (nn.ReLU, "forward")]
)
def test_unseen_code_that_is_patched_into_torch(owner, name, monkeypatch):
    model, stock = with_twin(nn.Sequential(Net(lambda x: -x), nn.ReLU()), channels_last=True)
    x = images()[0]
    with torch.no_grad():
        model(x), stock(x)
        monkeypatch.setattr(owner, name, lambda *args, **_: compiled_strides(args[-1]))
        torch.testing.assert_close(model(x), stock(x), rtol=1e-4, atol=1e-3)


def test_unseen_code_among_the_arguments():
    class Given(Net):
        def forward(self, x, options):
            return options["after"](self.second(self.first(x)))

    model, stock = with_twin(Given().requires_grad_(False), channels_last=True)
    for after in (torch.relu, compiled_strides):
        ours, theirs = (m(images()[0], options={"after": after}) for m in (model, stock))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert feature("channels_last")["calls"]


LAST = None


def in_global(board, x):
    global LAST
    LAST = x


def in_attribute(board, x):
    board.tensor = x


def in_item(board, x):
    board.items[0] = x


def appended(board, x):
    board.items.append(x)


def added(board, x):
    items = board.items
    items += [x]


@pytest.mark.parametrize("post", [in_global, in_attribute, in_item, appended, added])
def test_a_thread_that_watches_shared_state_finds_stocks_layout(post, monkeypatch):
    board, strides = types.SimpleNamespace(tensor=None, items=[None]), []
    monkeypatch.setitem(globals(), "LAST", None)

    def look():
        strides.extend(t.stride() for t in (LAST, board.tensor, *board.items) if t is not None)

    def watch(frame, event, _):
        """Stands for the moment at which the scheduler lets the other thread run."""
        if event == "return" and frame.f_code is post.__code__:
            thread = threading.Thread(target=look)
            thread.start(), thread.join()

    model = only(Net(lambda x: (post(board, x), x)[1]), channels_last=True)
    sys.setprofile(watch)
    try:
        y = model(images()[0])
    finally:
        sys.setprofile(None)
    assert strides == [y.stride()] and y.is_contiguous()


def test_a_module_that_calls_itself_runs_its_hooks_on_stocks_layout():
    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, x, depth=2):
            return self(self.conv(x), depth - 1) if depth else x

    model, stock = with_twin(Recursive().requires_grad_(False), channels_last=True)
    for m in (model, stock):
        m.register_forward_pre_hook(lambda _, inputs: (compiled_strides(inputs[0]), *inputs[1:]))
    torch.testing.assert_close(model(images()[0]), stock(images()[0]), rtol=1e-4, atol=1e-1)


def test_attention_layers_keep_their_fast_path():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    padding = torch.arange(36).expand(4, 36) > 30
    encoder = nn.TransformerEncoder(layer, 1)
    model = Net(lambda x: encoder(x.flatten(2).mT, src_key_padding_mask=padding)).eval()
    encoder.eval()
    with torch.no_grad():
        expected = model(images()[0])
        torch.testing.assert_close(only(model, channels_last=True)(images()[0]), expected)


def test_a_mode_sees_every_public_operator_that_the_audit_trusts():
    class Seen(Exception):
        pass

    class Stop(TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise Seen

    builtins = [f for owner in (torch, F) for f in vars(owner).values() if type(f) is type(len)]
    names = [name for name in dir(torch.Tensor) if not functions.bypasses_modes(name)]
    trusted = [*filter(functions.is_seen_by_modes, builtins), *(getattr(torch.Tensor, n) for n in names)]
    x, unseen = torch.ones(2, 2), set()
    with warnings.catch_warnings(), Stop():
        warnings.simplefilter("ignore")
        for function in filter(callable, trusted):
            for count in (1, 2, 3):
                with contextlib.suppress(Exception):
                    function(*[x] * count)
                    unseen.add(function.__name__)
    assert len(trusted) > 1000 and unseen <= {"is_vulkan_available", "get_device"}  # neither reads memory


class HandWritten(nn.Module):
    """A small U-Net whose other members are of no concern to `forward`."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)])
        self.up, self.head = nn.Conv2d(8, 4, 1), nn.Linear(64, 5)
        self.history = collections.deque()

    def log(self, value):
        self.history.append(value)

    def forward(self, x):
        if not isinstance(x, (torch.Tensor, nn.Parameter)):
            raise TypeError(f"{self.__class__.__name__} takes images")
        skips = []
        for layer in self.down:
            x = F.relu(layer(x.float()))
            skips.append(x)
        x = nn.ReLU()(self.up(torch.cat([x, skips.pop(0)], 1)))
        return self.head(F.max_pool2d(x, 2).view(x.size(0), -1).abs().add(1).log())


def test_a_hand_written_network_keeps_the_layout_under_its_own_hook():
    model, stock = with_twin(HandWritten(), channels_last=True)
    model.register_forward_hook(lambda module, _, y: module.log(y))
    assert_matches(model, stock, lambda m: m(images()[0]), 1e-4)
    assert used() == 3


def test_the_modules_beside_unseen_code_keep_the_layout():
    stock = nn.Sequential(Net(), nn.Sequential(nn.Conv2d(6, 3, 1), hooked()), Net()).requires_grad_(False)
    model = only(copy.deepcopy(stock), channels_last=True)
    torch.testing.assert_close(model(images()[0]), stock(images()[0]), rtol=1e-3, atol=1e-3)
    assert feature("channels_last")["calls"] == 5


def test_the_audit_keeps_no_model_alive():
    model = Net()
    model.owner = [model]
    only(model, channels_last=True)(images()[0])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def _torchvision(name):
    return pytest.importorskip("torchvision").models.get_model(name)


def _timm(name):
    return pytest.importorskip("timm").create_model(name, drop_path_rate=0.1)


def _transformers(name):
    import transformers

    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")())


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (_torchvision, "mobilenet_v3_small"),
        (_timm, "test_efficientnet"),
        slow(_transformers, "MobileNetV2"),
        *(slow(_torchvision, name) for name in ("resnet50", "efficientnet_b0", "densenet121")),
        *(slow(_timm, name) for name in ("tf_efficientnet_b0", "regnety_002", "mobilenetv4_conv_small")),
        *(slow(_transformers, name) for name in ("ResNet", "RegNet")),
    ],
)
def test_usual_models_pass_whole(build, name):
    model = only(build(name), channels_last=True)
    model(torch.randn(2, 3, 64, 64))
    assert used() > sum(isinstance(m, nn.Conv2d) for m in model.modules()) / 2
