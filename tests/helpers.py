import copy
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn

import hyperacc
from hyperacc.compat.generation import KNOWN_RELEASES
from hyperacc.guard import probe
from tests.invisible.stock import unpatched

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests/quick_start")))
DATA = ROOT / "tests/data"


def feature(name):
    return hyperacc.report().to_dict()["features"][name]


def ran(name, backend="cpu"):
    """True if the feature was called on that backend. A fallback would pass every comparison."""
    found = feature(name)
    assert (found["status"], found["backend"]) == ("applied", backend), found
    return found["calls"] > 0


#: The features that decline on an older torch than this, even when they are on.
LEAST_TORCH = {"compile": "2.10", "recompute": "2.8"}


def only(target, **options):
    for name, least in LEAST_TORCH.items():
        if options.get(name) is True and torch.__version__ < least:
            pytest.skip(f"{name} needs torch {least}")
    return hyperacc.optimize(target, **{"all": False, "strict": True} | options)


def with_twin(model, **options):
    """The model accelerated, and a stock copy."""
    stock = copy.deepcopy(model)
    return only(model, **options), stock


def close(actual, expected, tolerance=1e-5):
    """Equal dtype and shape, and no difference beyond `tolerance` times the largest value."""
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale + 1e-7)


def observe(model, run):
    """The output of `run(model)`, and the model's gradients and buffers after it."""
    torch.manual_seed(1)
    model.zero_grad()
    output = run(model)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output))
    return output, [p.grad for p in model.parameters()], list(model.buffers())


def assert_same(actual, expected, tolerance=1e-5):
    close(actual[0], expected[0], tolerance)
    largest = max((float(g.abs().max()) for g in expected[1] if g is not None), default=0.0)
    for got, want in zip(actual[1], expected[1], strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            # A gradient that is zero in exact arithmetic holds only the rounding errors of the others.
            scale = max(float(want.abs().max()), largest * 0.02)
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale + 1e-7)
    for got, want in zip(actual[2], expected[2], strict=True):
        close(got, want, tolerance) if want.is_floating_point() else torch.testing.assert_close(got, want)


def as_stock(function, *args, **kwargs):
    """Call it with hyperacc's patches and dispatcher kernels out of the process.

    An extension that hyperacc supplies has no original. The probe's switch gives it the reference.
    """
    with unpatched(), probe.running():
        return function(*args, **kwargs)


def process_state():
    """What hyperacc patches for the whole process, whatever the model."""
    kernels = {name for name in torch.library._impls if name.startswith("aten/")}
    return nn.Module.__call__, torch.autograd.backward, list(sys.meta_path), kernels


def assert_matches(model, stock, run, tolerance=1e-5):
    assert_same(observe(model, run), as_stock(observe, stock, run), tolerance)


def routed(**options):
    """Turn on CPU routes, which then serve the whole process for as long as the result lives."""
    return only(nn.Identity(), **options)


def agree(ours, theirs, *inputs, tolerance=1e-5):
    """Two functions give the same outputs and gradients, the second in float64."""
    wide = [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs
    ]

    def grads(outputs):
        return [
            g.to(y) for g, y in zip(probe.random_grads([y.float() for y in outputs]), outputs, strict=True)
        ]

    for got, want in zip(
        probe.evaluate(ours, inputs, grads), probe.evaluate(theirs, wide, grads), strict=True
    ):
        close(got.double(), want.double(), tolerance)


def on_threads(count, function):
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(1)


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
    return model


def tiny_llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes | changes)
    return LlamaForCausalLM(config)


class Mixed(nn.Module):
    """Has something for every model pass: convolutions, a `.view`, RMSNorm and Linear layers."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3)
        )
        self.head = nn.Sequential(nn.Linear(64, 24), nn.RMSNorm(24), nn.GELU("tanh"), nn.Linear(24, 5))

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


def images(count=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 3, 8, 8, generator=generator), torch.randint(5, (count,), generator=generator)


def _variables(env):
    """With this environment's programs first on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "PYTHONPATH": PYTHONPATH} | (env or {})
    return {name: value for name, value in variables.items() if value is not None}


def run(*command, env=None, check=True, timeout=240):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=_variables(env), timeout=timeout
    )
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def start(*command, env=None):
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=_variables(env),
        # A shell's background jobs inherit that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def interrupt_after(process, text):
    """Press Ctrl-C once the text shows on stderr, however long the host takes. Returns stdout."""
    shown = ""
    while text not in shown:
        line = process.stderr.readline()
        assert line, shown
        shown += line
    process.send_signal(signal.SIGINT)
    printed, complaints = process.communicate()
    assert process.returncode == 130, shown + complaints
    return printed


def python(code, **kwargs):
    return run(sys.executable, "-c", textwrap.dedent(code), **kwargs)


def upstream_vectors(name):
    """Expected values, each with its source."""
    return json.loads((DATA / "upstream_vectors.json").read_text())[name]


def compiled_mmcv(name):
    """What mmcv's compiled CPU kernels gave for scripts/record_mmcv.py."""
    return json.loads((DATA / "mmcv_compiled.json").read_text())[name]


#: What `use_backend` takes, and the device on which each runs here.
DEVICES = {"cpu": "cpu", "reference": "cpu"}
if importlib.util.find_spec("triton"):
    DEVICES["triton"] = "cuda" if torch.cuda.is_available() else "cpu"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def needs(package, least):
    """Skips a test of something that an older release lacks."""
    found = Version(importlib.metadata.version(package)).release
    return pytest.mark.skipif(found < Version(least).release, reason=f"needs {package} {least}")


def needs_known_loop(test):
    """Skips a test of `generate` where the feature declines."""
    release = ".".join(importlib.metadata.version("transformers").split(".")[:2])
    unknown = pytest.mark.skipif(release not in KNOWN_RELEASES, reason=f"transformers {release} is not known")
    return unknown(needs("torch", "2.10")(test))


def upstream(model, name="apply_rotary_pos_emb"):
    return getattr(pytest.importorskip(f"transformers.models.{model}.modeling_{model}"), name)
