"""Other libraries' private names: each is declared in compat/, exists, and is safe to lose."""

import ast
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import re

import pytest
import torch
from packaging.version import Version
from torch import nn

from hyperacc import compat
from hyperacc.compat import Private, missing
from hyperacc.compat.torch import compiler, modes
from hyperacc.options.table import FEATURES
from hyperacc.passes import Phase
from tests.helpers import ROOT, needs, python

MODULES = [found.name for found in pkgutil.walk_packages(compat.__path__, "hyperacc.compat.")]
for module in MODULES:
    importlib.import_module(module)

#: Parts of torch that a build may leave out, by a word in their names.
IS_BUILT = {
    "_dump_nccl": torch.distributed.is_nccl_available(),
    "_cuda_attach": torch.backends.cuda.is_built(),
    "mkldnn": torch.backends.mkldnn.is_available(),
}


def is_expected(name):
    if not importlib.util.find_spec(name.library):
        return False
    if name.since or name.until:
        installed = Version(importlib.metadata.version(name.library)).release
        if not Version(name.since or "0").release <= installed < Version(name.until or "9999").release:
            return False
    return all(is_built for word, is_built in IS_BUILT.items() if word in name.path)


def test_every_declared_name_exists():
    assert len(compat.DECLARED) > 80
    assert [name for name in compat.DECLARED if is_expected(name) and not name.exists] == []


def test_whatever_needs_a_name_is_known():
    diagnostics = {"step_times", "profiler", "memory snapshots", "flight recorder", "train_timeout_seconds"}
    diagnostics |= {"operator costs", "recomputation costs", "capture", "checkpoints"}
    known = {*diagnostics, *(row.name for row in FEATURES), *(phase.value for phase in Phase)}
    assert {needer for name in compat.DECLARED for needer in name.needed_by} <= known


def test_a_missing_name_is_told_from_a_present_one(monkeypatch):
    monkeypatch.setattr(compat, "DECLARED", [])
    Private("torch.nn", "Module._modules", "present")
    Private("torch_absent", "_name", "present")
    gone = [Private("torch.nn", "Module._gone", "a"), Private("torch._gone", "Class.__init__", "b")]
    assert missing("present") is None and not any(name.exists for name in gone)
    assert missing("present", "a") == "it needs torch.nn.Module._gone, which the installed release lacks"
    with pytest.raises(AttributeError, match=r"it needs torch\.nn\.Module\._gone"):
        gone[0].require()


# Losing a name


@pytest.fixture
def without(monkeypatch):
    """`without(name, module)` is a fresh copy of one of compat's modules, on a torch that lacks the name."""
    owner = Private.owner

    def load(gone, module):
        monkeypatch.setattr(compat, "DECLARED", [])
        monkeypatch.setattr(Private, "owner", lambda name: None if gone in repr(name) else owner(name))
        spec = importlib.util.find_spec(f"hyperacc.compat.torch.{module}")
        copy = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(copy)
        assert not all(name.exists for name in compat.DECLARED if gone in repr(name))
        return copy

    return load


def test_without_any_name_of_a_threads_state_replacements_stand_back(without, log):
    assert not modes.is_transformed()
    declared = [name for name in compat.DECLARED if "model" in name.needed_by]
    names = [
        name for name in declared if name.module.startswith(("torch._C", "torch.utils", "torch.autograd"))
    ]
    assert len(names) > 10
    for name in names:
        blind = without(repr(name), "modes")
        assert blind.is_transformed() and blind.is_batched(torch.ones(1)) and not blind.in_backward()
        assert repr(name) in missing("model") and repr(name) in log[-1]
        with blind.no_transforms(), blind.no_dispatch_modes():
            assert blind.foreign_modes() or "_len_" not in name.name
            assert blind.in_custom_function() or "fwd_grad" not in name.name


@pytest.mark.parametrize(
    ("gone", "module", "is_safe"),
    [
        (
            "Tensor._version",
            "tensors",
            lambda m: m.version_counter(x := torch.ones(1)) != m.version_counter(x),
        ),
        ("_use_count", "tensors", lambda m: not m.can_count_references()),
        ("_profiler_enabled", "profiler", lambda m: m.is_profiling()),
        ("_linear_pointwise", "onednn", lambda m: m.onednn_linear() is None),
        ("_fused_sdp_choice", "dispatcher", lambda m: not m.attention_is_decomposed()),
        ("_base_seed", "dataloader", lambda m: not m.is_supported()),
        ("_MapDatasetFetcher", "dataloader", lambda m: not m.is_supported()),
        ("_BaseDataLoaderIter", "dataloader", lambda m: len(m.loader_waits()) == 1 and missing("step_times")),
        ("_compiled_call_impl", "compiler", lambda m: missing("channels_last")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_without_a_name_the_answer_is_the_cautious_one(gone, module, is_safe, without):
    assert is_safe(without(gone, module))


def test_without_a_table_of_hooks_every_module_counts_as_hooked(monkeypatch):
    from hyperacc.compat.torch.modules import has_hooks

    plain, changed = nn.ReLU(), nn.ReLU()
    del vars(changed)["_backward_hooks"]
    assert has_hooks(changed) and not has_hooks(plain)
    monkeypatch.delattr(nn.modules.module, "_global_forward_hooks")
    assert has_hooks(plain)


def test_no_kernel_is_put_in_that_could_not_be_taken_out(without):
    before = set(torch.library._impls)
    with pytest.raises(AttributeError, match=r"needs torch\.library\.Library\._destroy"):
        without("_destroy", "dispatcher").override_below_autograd("mm", print)
    assert torch.library._impls == before


def test_without_any_name_a_job_trains_as_stock():
    done = python(f"""
        import importlib, torch, hyperacc
        from hyperacc import compat
        from torch.utils.data import DataLoader, TensorDataset

        compat.Private.owner = lambda name: None  # torch itself cannot do without them
        for module in {MODULES}:
            importlib.import_module(module)
        from tests.helpers import Mixed, images

        def train(optimize):
            torch.manual_seed(0)
            model = optimize(Mixed())
            optimizer = optimize(torch.optim.AdamW(model.parameters()))
            for x, y in optimize(DataLoader(TensorDataset(*images(12)), 4, shuffle=True)):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            return list(model.state_dict().values())

        stock = train(lambda target: target)
        ours = train(lambda target: hyperacc.optimize(target, strict=True))
        calls = sum(found["calls"] for found in hyperacc.report().to_dict()["features"].values())
        print(all(map(torch.equal, stock, ours)), calls)
        for name in ("rmsnorm", "matmul", "channels_last", "optimizer"):
            assert hyperacc.report().to_dict()["features"][name]["reason"].startswith("it needs torch."), name
    """)
    assert done.stdout == "True 0\n" and "which the installed release lacks" in done.stderr


# Where private names are used

#: Python's own, the C++ ABI's `std::set_terminate`, the extension that mmcv's wrappers call and hyperacc
#: supplies, and parts of file names.
NOT_DECLARED = {"_abc", "_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace", "_make"}
NOT_DECLARED |= {"_ZSt13set_terminatePFvvE", "_ext", "_native"}
PRIVATE = re.compile(r"_[A-Za-z]\w*|kineto_results")


def private_parts(dotted):
    parts = dotted.split(".")
    return set(filter(PRIVATE.fullmatch, parts)) if all(p.isidentifier() for p in parts if p) else set()


def is_own(node):
    """True for `self`, `cls` and `super()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return isinstance(node, ast.Name) and node.id in ("self", "cls", "super")


def parts_of_text(node):
    """The strings within the node that are only a piece of a longer one."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith(("with", "prefix", "suffix")):
        return node.args
    return node.values if isinstance(node, ast.JoinedStr) else []


def scan(source):
    """The private names that the code defines, those that it uses on itself, and those used on others."""
    defined, on_itself, on_others = set(), set(), set()
    nodes = list(ast.walk(ast.parse(source)))
    fragments = {id(part) for node in nodes for part in parts_of_text(node)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and is_own(node.value):
            (defined if isinstance(node.ctx, ast.Store) else on_itself).update(private_parts(node.attr))
        elif isinstance(node, ast.Attribute):
            on_others |= private_parts(node.attr)
        elif isinstance(node, ast.keyword):
            on_others |= private_parts(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in fragments:
            on_others |= private_parts(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                on_others |= private_parts(f"{getattr(node, 'module', '')}.{alias.name}")
    return defined, on_itself, on_others


def foreign_names(sources, declared):
    """For each source, the private names that belong to another library."""
    scans = {file: scan(source) for file, source in sources.items()}
    ours = set().union(*(defined for defined, _, _ in scans.values()))
    found = {
        file: ((on_itself - ours) | (on_others - (ours - declared))) - NOT_DECLARED
        for file, (_, on_itself, on_others) in scans.items()
    }
    return {file: names for file, names in found.items() if names}


def test_private_names_are_declared_and_used_only_in_compat():
    declared = {part for name in compat.DECLARED for part in private_parts(repr(name))}
    package = ROOT / "hyperacc"
    sources = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    allowed = {file: declared if file.startswith("compat/") else set() for file in sources}
    found = {file: names - allowed[file] for file, names in foreign_names(sources, declared).items()}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "use",
    ["module._x", "self._x", "getattr(module, '_x')", "f(_x=1)", "import torch._x", "from torch import _x"],
)
def test_the_check_sees_each_kind_of_use(use):
    own = "class Own:\n    def _mine(self): self._kept = other._mine()\n"
    assert foreign_names({"file": own + use}, set()) == {"file": {"_x"}}


def test_a_hook_that_is_never_compiled_drops_no_reference():
    code = """
        import sys
        from hyperacc.compat.torch.compiler import never_compiled
        hook = never_compiled(lambda: 1)
        hook()
        before = sys.getrefcount(None)
        for _ in range(1000):
            hook()
        assert sys.getrefcount(None) > before - 100
    """
    python(code)


@needs("torch", "2.8")
def test_the_compilers_settings_can_be_entered_within_themselves():
    before = torch._dynamo.config.recompile_limit
    with compiler.while_tracing:
        with compiler.while_tracing:
            pass
        assert torch._dynamo.config.recompile_limit == 4096
    assert torch._dynamo.config.recompile_limit == before
