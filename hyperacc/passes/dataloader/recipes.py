"""A recipe is everything that one batch depends on, by value: its rows, the transforms and some settings.

A worker reads nothing but its recipe and the files that the recipe names. So its batch is the right one
whenever the recipe, written again as the loop asks for that batch, has the same bytes.
"""

import collections
import io
import operator
import os
import pickle
import sys
import time
import types
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from hyperacc.compat import datasets as arrow
from hyperacc.compat.torch import dataloader as private
from hyperacc.compat.torch import modes
from hyperacc.passes.dataloader import known
from hyperacc.passes.dataloader.known import UnknownError
from hyperacc.runtime.imports import module_name


class Samples(list[Any]):
    """A batch that is not collated yet."""


def write(dataset: Any, collate_fn: Any, indices: list[Any]) -> bytes:
    """Raises UnknownError at anything that is not listed. Without indices, it checks all of the dataset."""
    if collate_fn is not default_collate:
        known.require(known.COLLATORS, collate_fn)
    indices, files, file = list(map(operator.index, indices)), list[str](), io.BytesIO()
    part = _part_of(dataset, indices, files)
    _Pickler(file).dump((part, collate_fn is default_collate, indices, _settings(), list(map(_stamp, files))))
    return file.getvalue()


def follow(recipe: bytes) -> Any:
    """Load a recipe's batch, as `load` would have where the recipe was written."""
    dataset, collates, indices, settings, _ = pickle.loads(recipe)
    if settings != _settings():
        raise UnknownError("a setting has changed since the worker started")
    return load(dataset, collates, indices)


def load(dataset: Any, collates: bool, indices: list[Any]) -> Any:
    """A worker's share of a batch: the samples, collated if that is the job of `default_collate`."""
    return private.fetch(dataset, default_collate if collates else Samples, indices)


def _settings() -> str:
    """The state of the process that the listed classes read."""
    # The hook with which `verify` and `tune` find the model ignores transforms.
    owners = [module_name(hook) for hook in private.hooks_on_every_module()]
    is_hooked = not all(owner.startswith("hyperacc.") for owner in owners)
    if is_hooked or modes.has_mode() or torch.is_autocast_enabled("cpu"):
        raise UnknownError("a torch mode, autocast or a hook on every module is active")
    if any(map(known.is_users_function, private.default_collate_functions())):
        raise UnknownError("default_collate has been extended")
    found: list[object] = [os.getcwd(), torch.get_default_dtype()]
    if vision := sys.modules.get("torchvision"):
        found.append(vision.get_image_backend())
    if tv_tensors := sys.modules.get("torchvision.tv_tensors"):
        found.append(type(tv_tensors.Mask(torch.zeros(1, 1)) + 0))  # shows `set_return_type`
    found.append(getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False))
    found.append(getattr(sys.modules.get("PIL.Image"), "MAX_IMAGE_PIXELS", None))
    return repr(found)


def _stamp(path: str) -> tuple[int, ...]:
    """Differs once the file has been written to or replaced."""
    status, now = os.stat(path), time.time_ns()
    # A second write within one tick of the file system's clock would keep the same time. The stamp of so
    # fresh a file therefore equals no other.
    tick = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    is_fresh = abs(now - status.st_ctime_ns) < tick
    return status.st_ino, status.st_size, status.st_mtime_ns, now if is_fresh else status.st_ctime_ns


def _rows(sequence: Any, indices: list[int]) -> dict[int, Any]:
    if type(sequence) not in (list, tuple, range, torch.Tensor) and not _is_array(sequence):
        raise UnknownError.about(sequence)
    return {index: sequence[index] for index in indices}


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _bare(cls: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(cls)
    vars(made).update(attributes)
    return made


def _part_of(dataset: Any, indices: list[int], files: list[str]) -> Any:
    """A dataset that answers for these indices alone. Appends the files that it would read to `files`."""
    known.require(known.IN_RECIPES, dataset)
    cls = type(dataset)
    if cls.__module__.startswith("datasets."):
        return _part_of_arrow(dataset, indices, files)
    # Its transforms and its loader, and any function that the user has attached.
    kept = {name: value for name, value in vars(dataset).items() if value is None or callable(value)}
    if cls is Subset:
        inner = {index: operator.index(row) for index, row in _rows(dataset.indices, indices).items()}
        kept |= {"indices": inner, "dataset": _part_of(dataset.dataset, list(inner.values()), files)}
    elif cls is ConcatDataset:
        # Its own `__getitem__` tells which rows of each part it reads, by leaving them in these as keys.
        asked: list[dict[int, int]] = [collections.defaultdict(int) for _ in dataset.datasets]
        kept["cumulative_sizes"] = dataset.cumulative_sizes
        private.fetch(_bare(cls, {**kept, "datasets": asked, "__getitems__": None}), list, indices)
        kept["datasets"] = [
            _part_of(part, list(rows), files) if rows or not indices else None
            for part, rows in zip(dataset.datasets, asked, strict=True)
        ]
    elif hasattr(dataset, "samples"):
        kept["samples"] = _rows(dataset.samples, indices)
        files += (path for path, _ in kept["samples"].values())
    else:
        kept |= {"data": _rows(dataset.data, indices), "targets": _rows(dataset.targets, indices)}
    return _bare(cls, kept)


def _part_of_arrow(dataset: Any, indices: list[int], files: list[str]) -> Any:
    form = dataset.format
    if form["type"] not in (None, "torch", "numpy", "custom") or "device" in form["format_kwargs"]:
        raise UnknownError("the dataset's format is not known to be safe in a worker")
    rows, attributes = arrow.split_rows(dataset, indices)
    for name, feature in dataset.info.features.items():
        if type(feature).__name__ == "Image":
            images = rows[name].combine_chunks().drop_null()
            files += images.field("path").filter(images.field("bytes").is_null()).to_pylist()
        elif _holds_image(feature):
            raise UnknownError(f"the column {name} nests images")
    positions = {index: position for position, index in enumerate(indices)}
    return _bare(Subset, {"dataset": _bare(type(dataset), attributes), "indices": positions})


def _holds_image(feature: Any) -> bool:
    if isinstance(feature, dict | list):
        return any(map(_holds_image, feature.values() if isinstance(feature, dict) else feature))
    return _holds_image(feature.feature) if hasattr(feature, "feature") else type(feature).__name__ == "Image"


def _tensor_of(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


class _Pickler(pickle.Pickler):
    """Pickle asks `reducer_override` about everything but numbers, strings and built-in containers."""

    def reducer_override(self, value: Any) -> Any:
        if any(value is rebuilder for rebuilder in (pickle.loads, _tensor_of, getattr)):
            return NotImplemented
        if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
            # A tensor's own pickle has its address and its whole storage. `numpy()` would mark the original.
            return _tensor_of, (value.clone().numpy(),)
        if _is_data(value):
            return pickle.loads, (pickle.dumps(value),)
        known.require(known.IN_RECIPES, value)
        return NotImplemented


def _is_data(value: Any) -> bool:
    """True for a value that holds no code, and that libraries of their own know how to pickle."""
    if isinstance(value, type | types.FunctionType):
        return value is torch.Tensor or value.__module__.startswith("torchvision.tv_tensors")  # v2's keys
    if _is_array(value) or isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):
        return not value.dtype.hasobject
    is_arrow_type = isinstance(value, getattr(sys.modules.get("pyarrow"), "DataType", ()))
    return is_arrow_type or isinstance(value, torch.dtype | PurePath | arrow.Rows)
