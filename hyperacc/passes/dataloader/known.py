"""The classes and functions that auto knows, each listed under the start of its module's name.

A dataset or transform belongs here only if its result follows from its attributes, its input and torch's
global generator, and if calling it changes nothing else.
"""

import sys
import types
from typing import Any

Table = dict[str, set[str]]


def _table(**names: str) -> Table:
    return {module.replace("__", "."): set(listed.split()) for module, listed in names.items()}


#: What a recipe may hold besides plain values. The first version's `RandomChoice` and `RandomOrder` draw
#: from Python's generator, so only those of `v2` are listed.
IN_RECIPES = _table(
    collections="OrderedDict",
    types="SimpleNamespace",
    torch__nn__modules="Identity ModuleList Sequential",
    torch__utils__data="ConcatDataset Subset default_collate",
    torchvision__datasets="""
        CIFAR10 CIFAR100 DatasetFolder FashionMNIST ImageFolder ImageNet MNIST
        StandardTransform default_loader pil_loader""",
    torchvision__io="decode_image read_image",
    torchvision__transforms="""
        AugMix AutoAugment AutoAugmentPolicy CenterCrop ColorJitter Compose ConvertImageDtype GaussianBlur
        Grayscale ImageClassification InterpolationMode Normalize PILToTensor Pad RandAugment RandomAffine
        RandomApply RandomCrop RandomErasing RandomGrayscale RandomHorizontalFlip RandomPerspective
        RandomResizedCrop RandomRotation RandomSolarize RandomVerticalFlip Resize ToTensor
        TrivialAugmentWide""",
    torchvision__transforms__v2="RGB RandomChoice RandomOrder ToDtype ToImage ToPureTensor",
    datasets="Dataset Features ClassLabel Image LargeList List Sequence Value",
)
#: They run in the training process, so a tokenizer that they hold is never copied.
COLLATORS = _table(
    transformers__data="""
        DataCollatorForLanguageModeling DataCollatorForSeq2Seq DataCollatorForTokenClassification
        DataCollatorWithPadding DefaultDataCollator default_data_collator"""
)
SAMPLERS = _table(
    torch__utils__data="""
        BatchSampler DistributedSampler RandomSampler SequentialSampler SubsetRandomSampler
        WeightedRandomSampler""",
    accelerate__data_loader="BatchSamplerShard SeedableRandomSampler SkipBatchSampler",
)

#: A method from any other package is the user's. Lightning and hyperacc wrap some of torch's.
_LIBRARIES = {
    *("torch", "torchvision", "datasets", "transformers", "accelerate"),
    *("hyperacc", "lightning", "lightning_fabric", *sys.stdlib_module_names),
}


class UnknownError(Exception):
    """Auto cannot tell what loading a batch depends on. The message says why."""

    @classmethod
    def about(cls, value: Any) -> "UnknownError":
        name = value.__name__ if isinstance(value, type | types.FunctionType) else type(value).__name__
        return cls(f"{name} is not known to be safe in a worker")


def is_users_function(value: object) -> bool:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    # `functools.wraps` copies `__module__`, so only the globals tell where a function was written.
    if not isinstance(value, types.FunctionType):
        return False
    return value.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def require(table: Table, value: Any) -> None:
    """Raise unless this function or class, or this object's exact class, is in the table and unpatched."""
    named = value if isinstance(value, type | types.FunctionType) else type(value)
    module = f"{named.__module__}."
    if not any(named.__name__ in names and module.startswith(f"{start}.") for start, names in table.items()):
        raise UnknownError.about(named)
    members = [member for base in getattr(named, "__mro__", ()) for member in vars(base).values()]
    if any(map(is_users_function, [named, *members])):
        raise UnknownError(f"{named.__name__} has been patched")
