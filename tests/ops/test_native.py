"""The C++ libraries: each instruction set, each way to borrow threads, and life without them."""

import ctypes
import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hyperacc import ops
from hyperacc.hardware import native
from tests.helpers import ROOT, on_threads, python, run

INSTRUCTION_SETS = {"default": "baseline", "avx2": "avx2", "avx512": "avx512"}


@pytest.mark.parametrize("capability", INSTRUCTION_SETS)
def test_each_instruction_set_meets_the_contract(capability):
    ladder, best = list(INSTRUCTION_SETS.values()), native.describe()
    if ladder.index(INSTRUCTION_SETS[capability]) >= ladder.index(best):
        pytest.skip(f"the other tests run on {best}, the best that this CPU has")
    selection = "(float64 and not triton) or every_16_bit or bit_for_bit"
    suites = (
        "ops/test_contract",
        "ops/test_contract_on_cpu",
        "passes/test_conv",
        "passes/test_attention",
        "passes/test_bernoulli",
    )
    files = [*(str(ROOT / f"tests/{name}.py") for name in suites), __file__]
    code = f"""
        import sys, pytest
        from hyperacc.hardware import native
        assert native.describe() == {INSTRUCTION_SETS[capability]!r}
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", {selection!r}, *{files!r}]))
    """
    python(code, env={"ATEN_CPU_CAPABILITY": capability})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_converts_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # With x = 1 and eps = 0, the result is the float32 weight rounded to the dtype of x.
    wide = values.float()
    for weight in (wide, (wide + wide.roll(1)) / 2, wide * 1.0003):
        stored = ops.rms_norm(torch.ones_like(values), weight, eps=0.0)
        torch.testing.assert_close(stored, weight.to(dtype), rtol=0, atol=0, equal_nan=True)
    # Under an enormous eps the normaliser is exactly 2**-60, which the weight undoes.
    small = values[(wide.abs() < 2**17) & (wide.abs() > 2**-40)][:, None]
    assert torch.equal(ops.rms_norm(small, torch.tensor([2.0**60]), eps=2.0**120), small)


def prototypes():
    """The parameters of each kernel, read from the C++ source."""
    source = "".join(file.read_text() for file in ROOT.glob("csrc/*/*.cpp"))
    return {name: rest.split(",") for name, rest in re.findall(r"HA_KERNEL\((\w+),([^)]*)\)", source)}


def bound_kernels():
    files = [file for file in ROOT.glob("hyperacc/**/*.py") if re.search(r'Kernel\(f?"', file.read_text())]
    names = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in names]
    return [value for module in modules for value in vars(module).values() if type(value) is native.Kernel]


def test_each_kernel_is_bound_once_and_has_the_types_of_its_prototype():
    declared, kernels = prototypes(), bound_kernels()
    assert sorted(kernel.name for kernel in kernels) == sorted(declared)
    scalars = {"i64": ctypes.c_int64, "double": ctypes.c_double}
    for kernel in kernels:
        expected = [ctypes.c_void_p if "*" in p else scalars[p.split()[0]] for p in declared[kernel.name]]
        assert kernel._function.argtypes == expected, kernel.name


def test_no_kernel_is_exported_without_a_signature():
    source = "".join(file.read_text() for file in ROOT.glob("csrc/*/*.cpp"))
    assert re.findall(r"HA_EXPORT [^(]*?(\w+)\(", source) == ["ha_lend_pool", "ha_source_hash"]


@pytest.mark.parametrize("sizes", [(1, 1), (1, 1, 1, 1)], ids=["too few", "too many"])
def test_a_call_with_the_wrong_number_of_arguments_raises(sizes):
    with pytest.raises(TypeError, match=f"ha_transpose takes 5 arguments, got {2 + len(sizes)}"):
        native.Kernel("ha_transpose")(torch.ones(1), torch.ones(1), *sizes)


def test_a_size_beyond_a_kernels_limit_is_not_reported_as_a_bad_index():
    geometry = native.struct(1, 1, 12, 12, 1, 1, 12, 12, 1, 1, 0, 0)  # a 12x12 filter on a 12x12 image
    with pytest.raises(ValueError, match="depthwise_forward: a size or a setting is beyond its limits"):
        native.Kernel("ha_depthwise_forward")(torch.ones(144), torch.ones(144), None, torch.ones(1), geometry)


def test_the_paths_that_the_kernels_comments_name_exist():
    source = "".join(file.read_text() for file in ROOT.glob("csrc/*/*"))
    paths = set(re.findall(r"hyperacc/[\w/]+(?:\.py)?", source))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_openmp_route_of_older_torch():
    x = torch.randn(301, 520)
    expected = ops.rms_norm(x)
    library = native._load()[0]
    core = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))
    library.ha_lend_pool(None, core.GOMP_parallel, core.omp_get_max_threads)
    try:
        assert torch.equal(on_threads(3, lambda: ops.rms_norm(x)), expected)
    finally:
        native._lend_pool(library)


def test_a_stale_build_is_not_used(monkeypatch, log):
    monkeypatch.setattr(native, "_source_hash", lambda folder: "edited")
    assert native._load.__wrapped__()[0] is None
    assert "make setup" in log[0]


def test_without_a_compiler_it_installs_and_says_that_it_runs_on_references(tmp_path):
    pytest.importorskip("scikit_build_core")
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    install = ["install", "--no-deps", "--no-build-isolation", "--target", "site", source]
    run(sys.executable, "-m", "pip", *install, env={"CXX": "/nowhere/c++"})
    assert not list((tmp_path / "site").rglob("*.so"))
    code = """
        import sys
        sys.meta_path[:] = [finder for finder in sys.meta_path if "hyperacc" not in type(finder).__module__]
        import torch, hyperacc
        assert hyperacc.__file__.startswith(sys.argv[1]), hyperacc.__file__
        hyperacc.optimize(torch.nn.RMSNorm(8), rmsnorm=True)(torch.randn(2, 8)).sum().backward()
        print(hyperacc.report().to_dict()["features"]["rmsnorm"]["backend"])
    """.replace("sys.argv[1]", repr(str(tmp_path / "site")))
    done = python(code, env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.strip() == "reference"
    assert "run on their PyTorch references" in done.stderr
