"""Python imports this in the processes that tests start.

A short job spends a fifth of its time in the cycle collector, which walks the objects of torch and
transformers while they are imported and again at exit. The demo runs without this file.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
