"""Import this in a script that runs to its end on several ranks, so that they exit cleanly.

A Gloo thread needs the GIL to free the tensors of a finished collective. If Python has begun to shut down
by then, the rank aborts with "terminate called without an active exception", with or without hyperacc.
`destroy_process_group` does not wait for the thread while a device mesh still holds the group.
See https://github.com/pytorch/pytorch/pull/179291.
"""

import atexit
import os
import time


@atexit.register
def _let_gloo_finish():
    if "LOCAL_RANK" in os.environ:
        time.sleep(0.5)
