"""Finds hyperacc_startup.pth, through which a launched command's processes load hyperacc."""

import os
import site
import subprocess
import sys
from pathlib import Path

from hyperacc.options.resolve import DISABLE, LAUNCHED

_BOOTSTRAP = Path(__file__).parents[1] / "startup" / "bootstrap"


def find() -> str | None:
    """An environment that is layered on another has the other's packages on `sys.path` alone."""
    folders = (*site.getsitepackages(), site.getusersitepackages(), *filter(None, sys.path))
    paths = (os.path.join(folder, "hyperacc_startup.pth") for folder in folders)
    return next(filter(os.path.exists, paths), None)


def runs() -> bool:
    """True if this environment's Python runs it without help."""
    code = "import sys; sys.exit('hyperacc.startup' not in sys.modules)"
    launched = os.environ | {LAUNCHED: "1", DISABLE: ""}
    return not subprocess.run([sys.executable, "-c", code], env=launched, capture_output=True).returncode


def variables() -> dict[str, str]:
    """With these, a Python also runs the hook of a folder that is on its path but is no site folder."""
    folders = [
        folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != str(_BOOTSTRAP)
    ]
    return {"PYTHONPATH": os.pathsep.join([str(_BOOTSTRAP), *(folders if any(folders) else [])])}
