"""Compares the checkpoints that two trials have saved, tensor by tensor."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from hyperacc.tools.harness.protocol import CHECKPOINTS, Save
from hyperacc.tools.verify import names
from hyperacc.tools.verify.gap import SMALLEST, Gap, distance, largest, typical_distance

#: The name of the gap for a whole file.
FILE = "a checkpoint"
#: A file's name may hold a metric or the time, so files are also paired by their tensors, and then by order.
_PAIRINGS: tuple[Callable[[Save], object], ...] = (
    lambda save: (save.file, list(save.tensors)),
    lambda save: list(save.tensors),
    lambda save: None,
)


def _pairs(stock: list[Save], other: list[Save]) -> Iterator[tuple[Save | None, Save | None]]:
    """Of the files that two trials saved after the same step."""
    partners: dict[int, Save] = {}
    unpaired = list(other)
    for key in _PAIRINGS:
        for index, save in enumerate(stock):
            matches = (place for place, each in enumerate(unpaired) if key(each) == key(save))
            if index not in partners and (place := next(matches, None)) is not None:
                partners[index] = unpaired.pop(place)
    yield from ((save, partners.get(index)) for index, save in enumerate(stock))
    yield from ((None, save) for save in unpaired)


def _role(name: str) -> str:
    """Such as `weight` or `exp_avg`."""
    return name.rpartition(".")[2]


def _tensor_gaps(rank: int, stock: Save, other: Save, noisy: tuple[str, ...]) -> Iterator[Gap]:
    norms = {name: math.hypot(*sketch) for name, (form, sketch) in stock.tensors.items() if "float" in form}
    of_role = dict.fromkeys(map(_role, norms), 0.0)
    for name, norm in norms.items():
        of_role[_role(name)] = largest([of_role[_role(name)], norm])
    of_file = largest(norms.values())
    for name, (form, sketch) in (other.tensors | stock.tensors).items():
        if len(sketch) == 1 and names.is_left_out(_role(name)):
            continue
        subject, size, words = f"{name} in the checkpoint {stock.file}".strip(), math.inf, ""
        if name not in stock.tensors or name not in other.tensors:
            words = f"only {'stock' if name in stock.tensors else 'the accelerated run'} has {subject}"
        elif (actual := other.tensors[name])[0] != form:
            words = f"{subject} is {actual[0]}, not {form}"
        elif f".{name}".endswith(noisy):
            continue
        else:
            # An optimizer's state for a gradient that is all rounding errors is small beside its peers.
            beside_peers = distance(sketch, actual[1], 0.0, SMALLEST * of_role.get(_role(name), 0.0))
            # The median overlooks a few wrong values, which count if they are large beside the whole file.
            beside_file = distance(sketch, actual[1], 0.0, of_file)
            size = max(min(typical_distance(sketch, actual[1], 0.0), beside_peers), beside_file)
        yield Gap(CHECKPOINTS, rank, stock.step, name, size, words, subject, precedes_step=True)


def gaps(
    rank: int,
    stock: Sequence[Save],
    other: Sequence[Save],
    last_step: int,
    flipped_by: float,
    noisy: Iterable[str],
) -> Iterator[Gap]:
    """By step `flipped_by`, rounding has flipped a metric, so a job may keep another model as its best.

    `noisy` names the parameters that only rounding errors move, such as a bias in front of a BatchNorm.
    """
    # A checkpoint has its own prefix in place of the model's name.
    endings = tuple(f".{name.partition('.')[2]}" for name in noisy if "." in name)
    sides = [[save for save in side if save.step <= last_step] for side in (stock, other)]
    for step in sorted({save.step for side in sides for save in side}):
        for a, b in _pairs(*([save for save in side if save.step == step] for side in sides)):
            if a and b:
                yield from _tensor_gaps(rank, a, b, endings)
            elif only := a or b:
                who = "stock" if a else "the accelerated run"
                words = f"only {who} saves the checkpoint {only.file}".strip()
                yield Gap(
                    CHECKPOINTS, rank, step, FILE, math.inf, words, "", True, is_excused=step >= flipped_by
                )
