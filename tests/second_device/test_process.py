"""The device is built once, and stays out of the process of the other tests."""

import concurrent.futures
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.helpers import needs, run
from tests.second_device import build

pytestmark = needs("torch", build.LEAST_TORCH)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Call it with the shell code that stands for the compiler. The cache is empty."""
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("CXX", str(script := tmp_path / "compiler"))

    def write(code):
        script.write_text(f"#!/bin/bash\n{code}\n")
        script.chmod(0o755)

    return write


def test_it_is_built_once_for_each_torch_however_many_ask_together(compiler, monkeypatch):
    compiler('echo >>builds; sleep 0.2; touch "${@: -1}"')
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        (library,) = set(pool.map(lambda _: build.shared_library(), range(3)))
    assert library.exists() and Path("builds").read_text() == "\n"
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    assert build.shared_library() != library


@pytest.mark.parametrize(
    ("version", "error"), [(f"{build.TESTED_TORCH}.0", RuntimeError), ("9.0.0", build.Unavailable)]
)
def test_a_failed_build_is_a_failure_only_with_the_tested_torch(version, error, compiler, monkeypatch):
    compiler('touch "${@: -1}"; echo "error: no such header" >&2; exit 1')
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(error, match="no such header"):
        build.shared_library()
    assert not list(build.CACHE.glob("*.so"))


def test_marked_tests_run_apart_and_their_failures_and_crashes_are_reported():
    try:
        build.shared_library()
    except build.Unavailable as reason:
        pytest.skip(str(reason))
    tests = """
        import os, pytest, torch

        @pytest.mark.second_device
        def test_passes(): assert torch.ones(1, device="sim").item() == 1

        def test_unmarked(): assert not hasattr(torch, "sim")

        @pytest.mark.second_device
        def test_fails(): assert torch.ones(1, device="sim").item() == 2

        @pytest.mark.second_device
        def test_crashes(): os._exit(1)
    """
    Path("test_example.py").write_text(textwrap.dedent(tests))
    Path("conftest.py").write_text('pytest_plugins = ["tests.second_device.plugin"]')
    printed = run(sys.executable, "-m", "pytest", "-q", check=False).stdout
    assert printed.startswith("..FF") and "2 failed, 2 passed" in printed
    assert "assert 1.0 == 2" in printed and "The process with the simulated device has ended" in printed
