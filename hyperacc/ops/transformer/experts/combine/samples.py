"""Sample calls of the experts' weighted sum."""

import torch

from hyperacc.ops.core.samples import Maker, Sample


def _sample(name: str, tokens: int, choices: int, width: int, weighted: bool = True, idle: int = 0) -> Sample:
    def arguments(make: Maker) -> tuple[object, ...]:
        rows = tokens * choices
        positions = torch.randperm(rows, generator=make.generator, device="cpu").view(tokens, choices)
        weights = make(tokens, choices, dtype=torch.float32 if idle else None) if weighted else None
        count = torch.tensor([rows - idle], dtype=torch.int32, device=make.device)
        return make(rows, width), weights, positions.to(make.device), count

    return Sample(name, arguments)


SAMPLES = (
    _sample("mixtral", 9, 2, 256),
    _sample("sentinels", 5, 3, 1061, idle=4),
    _sample("unweighted", 7, 4, 19, weighted=False, idle=1),
    _sample("empty", 0, 2, 8),
)
