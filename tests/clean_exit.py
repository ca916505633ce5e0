"""Import this in a script that runs to its end on several ranks, so that they exit cleanly.

A Gloo thread needs the GIL to free the tensors of a finished collective. If Python has begun to shut down
by then, the rank aborts with "terminate called without an active exception", with or without hyperacc.
`destroy_process_group` does not wait for the thread while a device mesh still holds the group.
In torch 2.7 it may wait for it with the GIL held, for ever, so a script calls `let_gloo_finish` before it.
See https://github.com/pytorch/pytorch/pull/179291.
"""

import atexit
import os
import time


@atexit.register
def let_gloo_finish():
    if "LOCAL_RANK" in os.environ:
        time.sleep(0.5)
