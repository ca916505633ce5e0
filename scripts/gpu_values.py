"""Compares the default set's losses and gradients with stock's, on a GPU or else on the simulated one.

At each step both have the same weights, so that no difference grows. Both are measured against stock in
float32: under autocast, hyperacc may be a few times as far from that as stock's own bfloat16 step is.
"""

import argparse
import copy
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hyperacc
from hyperacc.tools.bench.contender import in_new_process
from hyperacc.tools.bench.workloads import WORKLOADS

CASES = [(name, "bfloat16") for name in ("sft", "lora_checkpointed", "dpo", "moe", "glue", "convnext_tiny")]
CASES.insert(1, ("sft", "float32"))
SMALL_CASES = [("sft_miniature", "bfloat16")]
#: Enough for `padding` to time four steps with packing and four without, and to go on with its choice.
STEPS, SMALL_STEPS = 12, 3
#: The error that is allowed: this for float32's rounding, and a multiple of stock's own.
ROUNDING, TIMES_STOCKS_ERROR = {"loss": 1e-4, "gradient": 2e-3}, 3

#: A step's loss, and its gradients by parameter.
Step = tuple[float, dict[str, Tensor]]


def device_and_options() -> tuple[str, dict[str, Any]]:
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False
        return "cuda", {}
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import second_device

    second_device.install()
    return second_device.KIND, {"compile_backend": second_device.KIND}


def without_dropout(model: nn.Module) -> nn.Module:
    """Compiled dropout draws other masks than stock's, so no values could be compared."""
    for module in model.modules():
        if type(module).__name__ in ("Dropout", "StochasticDepth"):
            module.p = 0.0
    return model


def errors(step: Step, exact: Step) -> dict[str, float]:
    """The relative errors of the loss and of the worst gradient. A NaN counts as an infinite error."""
    (loss, gradients), (exact_loss, exact_gradients) = step, exact
    if gradients.keys() != exact_gradients.keys():
        raise AssertionError(f"only one side has a gradient for {gradients.keys() ^ exact_gradients.keys()}")
    # Some gradients are zero but for rounding, such as that of a bias before a softmax.
    least = 1e-3 * max(g.norm() for g in exact_gradients.values())
    found = {
        "loss": torch.tensor([abs(loss - exact_loss) / max(abs(exact_loss), 1)]),
        "gradient": torch.stack(
            [(gradients[name] - g).norm() / max(g.norm(), least) for name, g in exact_gradients.items()]
        ),
    }
    return {key: float(values.nan_to_num(torch.inf).max()) for key, values in found.items()}


def compare(name: str, dtype: str, steps: int) -> dict[str, Any]:
    (device, options), workload = device_and_options(), WORKLOADS[name]
    torch.manual_seed(0)
    stock = without_dropout(workload.model()).to(device)
    model, batches = copy.deepcopy(stock), [workload.batch_at(step) for step in range(steps)]

    def backward(model: nn.Module, batch: tuple[Tensor, Tensor], dtype: str) -> Step:
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = workload.loss(model, *(tensor.to(device) for tensor in batch))
        loss.backward()
        return loss.item(), {key: p.grad.cpu() for key, p in model.named_parameters() if p.grad is not None}

    # All of stock's steps come first, because hyperacc also patches the process.
    optimizer, history = torch.optim.AdamW(stock.parameters(), 1e-4), []
    for batch in batches:
        weights = {key: value.cpu() for key, value in stock.state_dict().items()}
        exact = backward(stock, batch, "float32")
        history.append((weights, exact, errors(backward(stock, batch, dtype), exact)))
        optimizer.step()

    optimizer, ours = torch.optim.AdamW(model.parameters(), 1e-4), []
    for part in (model, optimizer):
        hyperacc.optimize(part, **options)
    for batch, (weights, exact, _) in zip(batches, history, strict=True):
        model.load_state_dict(weights)
        ours.append(errors(backward(model, batch, dtype), exact))
        optimizer.step()

    worst = {key: max(found[key] for found in ours) for key in ROUNDING}
    stocks = {key: max(found[key] for *_, found in history) for key in ROUNDING}
    features = hyperacc.report().to_dict()["features"]
    problems = [
        f"the {key} differs"
        for key in ROUNDING
        if worst[key] > ROUNDING[key] + TIMES_STOCKS_ERROR * stocks[key]
    ]
    problems += [f"{key} fell back" for key, found in features.items() if found["status"] == "reverted"]
    return {
        "device": device,
        "errors": worst,
        "stocks_errors": stocks,
        "problems": problems,
        "features": features,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="gets the results, after each case")
    parser.add_argument("--small", action="store_true")
    arguments, rows = parser.parse_args(), []
    cases, steps = (SMALL_CASES, SMALL_STEPS) if arguments.small else (CASES, STEPS)
    for name, dtype in cases:
        try:
            # A bad memory access on a GPU ends its process, and must not cost the later cases.
            row = in_new_process(compare, name, dtype, steps)
        except Exception:
            row = {"problems": [traceback.format_exc()]}
        rows.append({"workload": name, "dtype": dtype} | row)
        arguments.json.write_text(json.dumps(rows, indent=1))
    for row in rows:
        found = [
            f"{key} error {error:.0e} (stock's {row['stocks_errors'][key]:.0e})"
            for key, error in row.get("errors", {}).items()
        ]
        print(f"{row['workload']}, {row['dtype']}:", ", ".join([*found, *(row["problems"] or ["the same"])]))
    return int(any(row["problems"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
