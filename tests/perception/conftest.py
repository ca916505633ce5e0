import importlib
import sys
import textwrap

import pytest
from torch import nn

from hyperacc.hardware.backends import use_backend
from tests.helpers import DEVICES, only


@pytest.fixture(params=DEVICES)
def device(request):
    """Forces each backend in turn, and gives its device."""
    with use_backend(request.param):
        yield DEVICES[request.param]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes Python files that can be imported, and are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    tops = set()

    def write(files):
        for name, text in files.items():
            tops.add(name.split("/")[0].removesuffix(".py"))
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    yield write
    for name in [n for n in sys.modules if n.split(".")[0] in {*tops, "MultiScaleDeformableAttention"}]:
        del sys.modules[name]


#: Kept out of `sys.modules` between tests, where any other test's default set would find and patch them.
_supplied = {}


@pytest.fixture
def mmcv_ops():
    """mmcv's own Python classes, over the extension that hyperacc supplies."""
    pytest.importorskip("mmcv")
    sys.modules.update(_supplied)
    only(nn.Identity(), perception=True, strict=False)
    yield importlib.import_module("mmcv.ops")
    _supplied.update({name: sys.modules.pop(name) for name in ("mmcv._ext", "mmcv.ops.focal_loss")})
