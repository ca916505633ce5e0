"""Runs hyperacc_startup.pth where Python has not, and then the `sitecustomize` that this one hides.

Python reads .pth files only in its site folders, not in those that `PYTHONPATH` or another .pth file adds.
Any Python that a launched command starts loads this file, also one that has no hyperacc.
"""

import importlib.util
import os
import site
import sys

_HOOK = "hyperacc_startup.pth"

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if "hyperacc" not in sys.modules and importlib.util.find_spec("hyperacc"):
    for _folder in [folder for folder in sys.path if os.path.exists(os.path.join(folder, _HOOK))][:1]:
        site.addpackage(_folder, _HOOK, set())

_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
