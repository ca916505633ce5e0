"""What hyperacc_startup.pth imports, in the processes where it imports anything."""

import importlib
import os
import sys

from hyperacc.runtime.imports import when_imported

#: Accelerate's programs that read or write its config file. hyperacc_startup.pth has the same list.
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate-config")
#: These import torch without training anything.
_HELPERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "hyperacc", "hyperacc.cli")


def _start() -> None:
    command = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else (sys.argv or [""])[0]
    program = os.path.basename(command).removeprefix("-m")
    if program in _ACCELERATE or program.startswith("accelerate.commands."):
        when_imported(
            "accelerate.commands.config.config_args",
            lambda module: importlib.import_module(f"{__name__}.config_args").patch(module),
        )
        when_imported("accelerate", lambda _: importlib.import_module(f"{__name__}.launch").rewrite(program))
    elif program not in _HELPERS and "compile_worker" not in command:
        # One of these may be what imports torch. A waiter now lets the shim wait for the end of its import.
        for library in ("accelerate", "lightning.pytorch", "pytorch_lightning"):
            when_imported(library, lambda _: None)
        # Waiting for torch leaves the command's other Python processes alone.
        when_imported("torch", lambda _: importlib.import_module("hyperacc.auto"))


_start()
