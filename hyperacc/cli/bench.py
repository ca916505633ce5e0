"""Time training steps and operators beside stock PyTorch, torch.compile, hand tuning and installed peers."""

import argparse
import os
from collections.abc import Callable

_DEVICES = ("cpu", "cuda")
_CONTENDERS = ("stock", "compile", "hand-tuned", "peers", "callback")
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
        help="steps, operators, memory, costs, host, or one such as llama or rmsnorm",
    )
    add("--json", metavar="FILE", help="also save the results here")
    add("--device", choices=_DEVICES, help="default: a GPU if there is one")
    add("--contenders", nargs="+", choices=(*_CONTENDERS, "expert", *_OTHER_WAYS_IN), default=_CONTENDERS)
    add("--baseline", metavar="FOLDER", help="also race the release that is installed there")
    add("--turns", type=_at_least(2), default=12, help="timed turns for each contender")
    add("--precision", default="32-true", choices=("32-true", "bf16-mixed"), help="of training steps")
    add("--set", action="append", type=_pair, default=[], metavar="OPTION=VALUE", help="for training steps")
    add("--verbose", action="store_true", help="print the log of each workload's last contender")
    add("--dtypes", nargs="+", choices=("float32", "bf16"), help="of operators")
    add("--scale", type=_at_least(1), default=1, help="multiplies the operators' rows, points or queries")


def main(arguments: argparse.Namespace) -> int:
    # Otherwise the profiler that measures memory prints into the table.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from hyperacc.tools.bench import suite

    return suite.run(arguments, _DEVICES)
