"""The current device, and its streams and events. Work runs at once, so these only keep the books."""

import collections
import contextlib
import threading
import time

import torch

from . import ledger
from .library import KIND, native

#: For each device, the seconds of work that `occupy` has added to its clock.
_occupied = collections.Counter()


def current_device():
    return native().sim_current_device()


def index_of(device):
    """The number of a device that is given in any of the ways that `torch.cuda` takes."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def set_device(device):
    native().sim_set_device(index_of(device))


@contextlib.contextmanager
def on_device(device):
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def occupy(device, seconds):
    """Stands for a long kernel. Only the events of that device see the time pass."""
    _occupied[index_of(device)] += seconds


def synchronize(device=None):
    default_stream(device).synchronize()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device(KIND, index_of(device))
        # FSDP2 names a stream to torch's core by these, and the core knows one stream on each device.
        core = torch.Stream(self.device)
        self.stream_id, self.device_index, self.device_type = (
            core.stream_id,
            core.device_index,
            core.device_type,
        )

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        """Only the stream waits, which costs the host nothing."""

    def wait_stream(self, stream):
        """Only the stream waits, which costs the host nothing."""

    def synchronize(self):
        native().sim_deliver_downloads()
        # The model's kernels are on the default stream, so a wait for another one does not drain their queue.
        if self is default_stream(self.device):
            ledger.record("wait", f"synchronize {self.device}")


class Event:
    def __init__(self, enable_timing=False):
        self._has_timing, self._stream, self._seconds = enable_timing, None, None

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._seconds = time.perf_counter() + _occupied[self._stream.device.index]

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        native().sim_deliver_downloads()
        return True

    def synchronize(self):
        if self._stream:
            self._stream.synchronize()

    def elapsed_time(self, end):
        if not (self._has_timing and end._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._stream.device != end._stream.device:
            raise RuntimeError("Both events must be recorded on the same device.")
        return 1000 * (end._seconds - self._seconds)


class _Chosen(threading.local):
    def __init__(self):
        #: For each device, the stream that this thread has made current.
        self.streams = {}


_defaults, _chosen = {}, _Chosen()


def default_stream(device=None):
    index = index_of(device)
    if index not in _defaults:
        _defaults[index] = Stream(index)
    return _defaults[index]


def current_stream(device=None):
    return _chosen.streams.get(index_of(device)) or default_stream(device)


@contextlib.contextmanager
def on_stream(stream):
    """As on CUDA, the stream's device becomes the current one too."""
    previous = current_stream(stream.device)
    _chosen.streams[stream.device.index] = stream
    try:
        with on_device(stream.device):
            yield
    finally:
        _chosen.streams[stream.device.index] = previous
