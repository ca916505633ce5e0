"""Watches for the import of extension modules, and stands in for those that are missing."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hyperacc.options.table import FEATURES, MMCV, OPENMMLAB, PERCEPTION, Feature
from hyperacc.runtime.imports import Finder, LoaderProxy


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a module's name, perhaps with `*` as a wildcard, or with a leading dot the end of one."""
    return any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    """Every import comes through here, so only a pattern with a wildcard pays for one."""
    if pattern.startswith("."):
        return f".{name}".endswith(pattern)
    return fnmatchcase(name, pattern) if "*" in pattern else name == pattern


#: What mmcv's `collect_env` asks at the start of every job.
_BUILD_FACTS = ("get_compiler_version", "get_compiling_cuda_version")


class StubModule(ModuleType):
    """An extension that is missing. The passes put into it the functions that they supply."""

    #: Why the real module is not in use.
    __reason__ = "is not installed"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if not matches(self.__name__, OPENMMLAB):
            raise AttributeError(_unavailable(self, name))
        if self.__name__ == MMCV and name in _BUILD_FACTS:
            return lambda: "n/a"

        # These libraries look up their functions at import.
        def missing(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(_unavailable(self, name))

        return missing


#: Packages that only pass a call on to an operator.
_PASSING = ("hyperacc.", "mmcv.", "mmdet3d.ops.", "mmengine.", "torch.")


def _caller() -> str:
    for frame, line in traceback.walk_stack(None):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_PASSING):
            return f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
    return "the program"


def _unavailable(module: StubModule, name: str) -> str:
    remedy = "hyperacc does not have this operator, so it needs the compiled extension."
    for feature in (feature for feature in FEATURES if matches(module.__name__, feature.supplies)):
        for extension in extensions_of(feature):
            if matches(module.__name__, [extension.module]) and name in extension.functions:
                remedy = f"Set {feature.variable}=1 or {PERCEPTION.variable}=1 to have hyperacc supply it."
    return (
        f"{module.__name__}.{name} is not available, and {_caller()} needs it. "
        f"{module.__name__} {module.__reason__}. {remedy}"
    )


def extensions_of(feature: Feature) -> Sequence[Any]:
    """What the feature answers for. This imports torch."""
    return importlib.import_module(f"{feature.module}.targets").EXTENSIONS


@dataclass(frozen=True, eq=False)
class Watch:
    names: tuple[str, ...]
    #: Those of them to stand in for.
    supplied: tuple[str, ...]
    loaded: Callable[[ModuleType], object]


_watches: list[Watch] = []


def _watch_loading(name: str, spec: Any) -> ModuleSpec | None:
    supply = any(matches(name, watch.supplied) for watch in _watches)
    # A folder of unbuilt sources is found as a namespace package, which has no loader yet.
    if spec is None or spec.loader is None:
        return ModuleSpec(name, _Loader(None, True)) if supply else spec  # type: ignore[arg-type]
    spec.loader = _Loader(spec.loader, supply)
    return spec


_finder = Finder(lambda name: any(matches(name, watch.names) for watch in _watches), _watch_loading)


class _Loader(LoaderProxy):
    def __init__(self, real: Any, supply: bool) -> None:
        super().__init__(real)
        self._supply = supply

    def _stub(self, name: str, error: ImportError) -> StubModule:
        """For an extension that was built against another torch."""
        if not self._supply:
            raise error
        module = StubModule(name)
        module.__reason__ = f"does not load ({error})"
        return module

    def create_module(self, spec: ModuleSpec) -> Any:
        try:
            return self._real.create_module(spec) if self._real else StubModule(spec.name)
        except ImportError as error:
            return self._stub(spec.name, error)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        if not isinstance(module, StubModule):
            try:
                super().exec_module(module)
            except ImportError as error:
                sys.modules[name] = self._stub(name, error)
                sys.modules[name].__spec__ = module.__spec__
        for watch in [watch for watch in _watches if matches(name, watch.names)]:
            watch.loaded(sys.modules[name])


def start(watch: Watch) -> Callable[[], None]:
    """Call `watch.loaded` for each module that it names, now or once imported. Returns a way to stop."""

    def stop() -> None:
        _watches.remove(watch)
        if not _watches and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)

    # A quick first test, for thousands of modules.
    endings = tuple(name.rpartition("*")[2].lstrip(".") for name in watch.names)
    for name, module in list(sys.modules.items()):
        if name.endswith(endings) and module is not None and matches(name, watch.names):
            watch.loaded(module)
    _watches.append(watch)
    _finder.install()
    return stop
