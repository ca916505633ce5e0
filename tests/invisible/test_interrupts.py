"""Python drops what a collector's callback, a weak reference's or a fork's hook raises, Ctrl-C included."""

import ctypes
import functools
import gc
import re
import signal

import pytest
import torch
from torch import nn

from hyperacc.runtime.weak import WeakIdDict, WeakIdSet
from tests.helpers import ROOT, only, python


class Interrupter:
    """Presses Ctrl-C as it is freed, without running any Python code."""

    __del__ = staticmethod(functools.partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT)))


@pytest.fixture(autouse=True)
def only_our_callbacks():
    """hypothesis has a Python callback in the collector, and a background job starts with SIGINT ignored."""
    others, gc.callbacks[:] = gc.callbacks[:], []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
    gc.callbacks += others


def go_on():
    """Calling a Python function runs the handlers of pending signals."""


def test_during_a_collection():
    only(nn.Linear(2, 2), gc=True, gc_monitor=True, step_times=True)
    gc.collect(0)
    cycle = [Interrupter()]
    cycle.append(cycle)
    del cycle
    with pytest.raises(KeyboardInterrupt):
        gc.collect(0)
        go_on()


def test_weak_containers_forget_what_is_freed():
    kept, freed, members, values = torch.ones(2), torch.ones(2), WeakIdSet(), WeakIdDict()
    members |= [kept, freed]
    values[kept], values[freed] = 1, 2
    doomed = [freed, Interrupter()]  # a list frees its last item first
    del freed
    with pytest.raises(KeyboardInterrupt):
        doomed.clear()
        go_on()
    assert [id(member) for member in (*members, *values)] == [id(kept)] * 2
    assert (len(members), len(values), values[kept]) == (1, 1, 1)


def test_no_python_code_of_ours_runs_in_a_process_while_it_forks():
    code = """
        import os, signal, sys, torch, hyperacc

        hyperacc.optimize(torch.nn.Linear(1, 1), all=False, malloc=True, comm={"trace_buf_size": 8})
        mask, called = signal.pthread_sigmask(signal.SIG_BLOCK, ()), []
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
        if not os.fork():
            sys.setprofile(None)
            os._exit(signal.pthread_sigmask(signal.SIG_BLOCK, ()) != mask)
        sys.setprofile(None)
        ours = [file for file in called if file.startswith(hyperacc.__path__[0])]
        print(ours, os.wait()[1], signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask)
    """
    assert python(code).stdout == "[] 0 True\n"


def test_while_a_model_and_its_optimizer_are_freed():
    """In a new process, because Dynamo, once it has run, gives every module a Python callback of its own."""
    code = """
        import gc, signal, weakref, pytest, torch, hyperacc
        from tests.helpers import Mixed, images
        from tests.invisible.test_interrupts import Interrupter, go_on

        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = hyperacc.optimize(Mixed(), channels_last=True)
        optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()))
        model(images()[0]).sum().backward()
        optimizer.step()
        gc.collect(1)
        doomed, reference = [model, optimizer, Interrupter()], weakref.ref(model)
        del model, optimizer
        with pytest.raises(KeyboardInterrupt):
            doomed.clear()
            go_on()
        print(reference())
    """
    assert python(code).stdout == "None\n"


def test_the_package_uses_no_python_callback_of_a_weak_reference():
    swallows = re.compile(r"weakref\.(Weak|finalize)|weakref\.ref\(.*, lambda|WeakTensorKey|def __del__")
    files = [file for file in (ROOT / "hyperacc").rglob("*.py") if file.name != "weak.py"]
    assert not [file for file in files if swallows.search(file.read_text())]
