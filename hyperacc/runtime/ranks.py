"""This process's place in the job."""

import os
import sys
from dataclasses import dataclass

_VARIABLES = {
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID"),
    "world_size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"),
    "local_size": ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    #: Ranks on this host, or None where the launcher does not say.
    local_size: int | None = 1


def _read(field: str) -> int | None:
    values = (os.environ.get(name, "").strip() for name in _VARIABLES[field])
    return next((int(value) for value in values if value.isdecimal()), None)


def has_group() -> bool:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def current() -> Ranks:
    """Ask the process group if there is one, and otherwise the launcher's variables."""
    rank, world_size = _read("rank") or 0, _read("world_size") or 1
    if has_group():
        distributed = sys.modules["torch.distributed"]
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    local_rank = _read("local_rank") or 0
    alone = world_size == 1 and local_rank == 0
    return Ranks(rank, world_size, local_rank, _read("local_size") or (1 if alone else None))
