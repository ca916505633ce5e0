import gc
import importlib
import logging
import os
import sys
import types

# Two test processes share the cores. Set before torch loads, and inherited by subprocesses.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("HA_")]:
    del os.environ[name]

import hypothesis
import pytest
import torch

import hyperacc
from hyperacc import outcomes
from hyperacc.hardware import limits

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if sanitized := os.environ.get("SANITIZED_KERNELS"):  # set by `make sanitize`
    hyperacc.__path__.insert(0, sanitized)
    assert importlib.import_module("hyperacc.hardware.native")._load()[0]._name.startswith(sanitized)

pytest_plugins = ["tests.second_device.plugin"]

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)
    outcomes.begin()
    variables = dict(os.environ)
    yield
    hyperacc.undo()
    monkeypatch.undo()
    for name in os.environ.keys() - variables.keys():  # Lightning and Accelerate leave some behind
        del os.environ[name]
    torch.use_deterministic_algorithms(False)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def short_collection(monkeypatch):
    """The `gc` feature collects between stages, which takes most of a second over all that pytest imports.

    Here it collects the young generations only. The processes that tests start collect in full.
    """
    young = types.SimpleNamespace(**vars(gc) | {"collect": lambda: gc.collect(1)})
    monkeypatch.setattr("hyperacc.passes.host.gc.gc", young)


@pytest.fixture
def log():
    """The messages of hyperacc's logger, as a growing list."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("hyperacc").addHandler(handler)
    yield messages
    logging.getLogger("hyperacc").removeHandler(handler)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands in for /proc, /sys and /dev. Call it with a dict of files to create."""
    root = tmp_path / "host"
    monkeypatch.setattr(limits, "ROOT", root)

    def write(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    return write


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
