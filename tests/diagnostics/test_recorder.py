import os
import pickle
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed

import hyperacc
from hyperacc.diagnostics.flight_recorder import FlightRecorder
from tests.diagnostics.watching import watched_loop
from tests.helpers import python

COMM = {"trace_buf_size": 50, "save_traces_folder": "fr", "save_traces_file_prefix": "r"}


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda: distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    hyperacc.undo()
    distributed.destroy_process_group()


def test_the_variables_stand_before_the_group_and_the_users_win(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ENABLE_MONITORING", "0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    hyperacc.HyperAccPlugin()
    assert dict(os.environ) == before and not list(Path().iterdir())
    hyperacc.HyperAccPlugin(comm=COMM, job={"dump_folder": "out"})
    expected = {
        "TORCH_FR_BUFFER_SIZE": "50",
        "TORCH_FR_DUMP_TEMP_FILE": str(Path("out/fr/r").absolute()),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    }
    assert expected.items() <= os.environ.items()
    hyperacc.undo()
    assert dict(os.environ) == before


def test_coming_after_the_group_is_said(group, log):
    group()
    hyperacc.HyperAccPlugin(comm=COMM | {"init_timeout_seconds": 7})
    assert sum("Too late" in line for line in log) == 2


def test_the_timeouts_apply_in_turn_and_are_restored(group):
    def timeout():
        return distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout

    handler = signal.getsignal(signal.SIGTERM)
    optimizer = torch.optim.SGD([torch.ones(1)])
    hyperacc.optimize(optimizer, comm={"init_timeout_seconds": 300, "train_timeout_seconds": 100})
    group()
    assert timeout() == timedelta(seconds=300)
    optimizer.step()
    assert timeout() == timedelta(seconds=100)
    hyperacc.undo()
    assert (timeout(), signal.getsignal(signal.SIGTERM)) == (timedelta(seconds=300), handler)


def test_dumps_end_nothing_and_sigterm_still_does_from_inside_native_code():
    code = """
    import ctypes, multiprocessing, os, pathlib, shutil, signal, threading, time, torch, hyperacc
    hyperacc.optimize(torch.nn.Linear(1, 1), all=False, comm={"trace_buf_size": 9})
    stacks = pathlib.Path("outputs/comm_traces/stacks.0.txt")

    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
    child.start(), child.terminate(), child.join()
    print(child.exitcode, stacks.exists())

    os.kill(os.getpid(), signal.SIGUSR2)
    while not stacks.exists():
        time.sleep(0.01)
    print(stacks.read_text().splitlines()[0], flush=True)

    torch.optim.SGD([torch.ones(1)]).step()
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    """
    done = python(code, check=False, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "-15 False\nRank 0 received SIGUSR2\n")
    facts = pickle.loads(Path("outputs/comm_traces/rank_0").read_bytes())["hyperacc"]
    assert (facts["reason"], facts["step"]) == ("received SIGTERM", 2)


def test_sigterm_in_the_middle_of_an_errors_dump_does_not_lose_it():
    code = """
    import os, signal, time, torch, hyperacc
    hyperacc.optimize(torch.nn.Linear(1, 1), all=False, comm={"trace_buf_size": 9})

    def terminated_meanwhile():
        hyperacc.diagnostics.flight_recorder.recorded_collectives = list
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
        return []

    def train():
        raise RuntimeError("peer is gone")

    hyperacc.diagnostics.flight_recorder.recorded_collectives = terminated_meanwhile
    train()
    """
    assert python(code, check=False, timeout=60).returncode == -signal.SIGTERM
    facts = pickle.loads(Path("outputs/comm_traces/rank_0").read_bytes())["hyperacc"]
    assert facts["reason"] == "raised RuntimeError: peer is gone"
    assert facts["stacks"]["MainThread"][0]["name"] == "train"


def test_an_error_is_dumped_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    hyperacc.optimize(torch.nn.Linear(1, 1), all=False, comm=COMM)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.ones(1).backward()
    assert "does not require grad" in Path("outputs/fr/stacks.0.txt").read_text()


def test_an_error_given_without_its_thread_is_the_callers():
    hyperacc.optimize(torch.nn.Linear(1, 1), all=False, comm=COMM)
    (recorder,) = (found for found in watched_loop().instruments if isinstance(found, FlightRecorder))

    def train():
        raise RuntimeError("peer is gone")

    with pytest.raises(RuntimeError) as raised:
        train()
    recorder.dump("raised", raised.value)
    stacks = pickle.loads(Path("outputs/fr/r0").read_bytes())["hyperacc"]["stacks"]
    assert stacks["MainThread"][0]["name"] == "train"


def test_a_dump_that_cannot_be_written_costs_a_warning(log):
    hyperacc.optimize(torch.nn.Linear(1, 1), comm=COMM)
    Path("outputs/fr").rmdir()
    Path("outputs/fr").touch()
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.ones(1).backward()
    assert "Could not write" in log[-1]
