"""Time training steps and operators beside stock PyTorch, an expert's rewrite, torch.compile and peers."""

import argparse
import os
from collections.abc import Callable

_DEVICES = ("cpu", "cuda")
_CONTENDERS = ("stock", "expert", "compile", "hand-tuned", "peers", "slow-mkl", "callback")
_OTHER_WAYS_IN = ("strategy", "flag", "plugin", "launch", "optimize", "auto", "run")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return number


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected OPTION=VALUE, got {text!r}")
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="a group (steps, operators, memory, costs, host) or one benchmark, such as llama; default: all",
    )
    add("--json", metavar="FILE", help="also save the results here")
    add("--device", choices=_DEVICES, help="where to run; default: a GPU if there is one")
    add(
        "--contenders",
        nargs="+",
        choices=(*_CONTENDERS, *_OTHER_WAYS_IN),
        default=_CONTENDERS,
        help="what to time; peers are TRL, Liger-Kernel and mmcv, where they are installed",
    )
    add("--baseline", metavar="FOLDER", help="also time the release of hyperacc that is installed there")
    add("--turns", type=_at_least(2), default=12, help="how often each contender is timed")
    add(
        "--precision",
        default="32-true",
        choices=("32-true", "bf16-mixed"),
        help="precision of training steps",
    )
    add(
        "--set",
        action="append",
        type=_pair,
        default=[],
        metavar="OPTION=VALUE",
        help="give hyperacc this option in training steps; can be repeated",
    )
    add("--verbose", action="store_true", help="print the log of each contender that trains")
    add("--dtypes", nargs="+", choices=("float32", "bf16"), help="dtypes in which operators are timed")
    add(
        "--scale",
        type=_at_least(1),
        default=1,
        help="multiply the operators' rows, points or queries by this",
    )


def main(arguments: argparse.Namespace) -> int:
    # Otherwise the profiler that measures memory prints into the table.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from hyperacc.tools.bench import mkl

    with mkl.fast_path():
        from hyperacc.tools.bench import suite  # which imports torch

        return suite.run(arguments, _DEVICES)
