"""The pytest plugin that runs each test marked `second_device` in a process that has the device.

A PrivateUse1 backend becomes `torch.accelerator` and takes over pinning, which the other tests must not see.
So the first marked test starts a second pytest, which stays alive. That is sent the id of each marked test,
and sends back its reports. Selection, xdist and the summary therefore work as for any other test.
"""

import contextlib
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile

import pytest
from _pytest.runner import runtestprotocol

from . import Unavailable, install

MARK = "second_device"


def pytest_addoption(parser):
    parser.addoption(
        "--second-device",
        action="store_true",
        help="install the simulated device in this process and run only its tests, as --pdb needs",
    )
    parser.addoption("--second-device-pipe", type=int, help="internal: run the tests that this pipe names")


def pytest_configure(config):
    config.addinivalue_line("markers", f"{MARK}: runs on the simulated device, in a process apart")
    is_here = config.getoption("--second-device")
    config.pluginmanager.register(InThisProcess(config) if is_here else InAnotherProcess(config))


class InThisProcess:
    def __init__(self, config):
        self._pipe, self._unavailable = config.getoption("--second-device-pipe"), None
        try:
            install()
        except Unavailable as reason:
            self._unavailable = str(reason)

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker(MARK)])
        items[:] = [item for item in items if item.get_closest_marker(MARK)]
        for item in items if self._unavailable else ():
            item.add_marker(pytest.mark.skip(reason=self._unavailable))

    def pytest_runtestloop(self, session):
        if self._pipe is None:
            return None
        items, config = {item.nodeid: item for item in session.items}, session.config
        with multiprocessing.connection.Connection(self._pipe) as pipe, contextlib.suppress(EOFError):
            for name in iter(pipe.recv, None):
                reports = runtestprotocol(items[name], log=False)
                pipe.send(
                    [config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports]
                )
        return True


class InAnotherProcess:
    def __init__(self, config):
        self._config, self._process = config, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not item.get_closest_marker(MARK):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        # The test before this one has left those of its fixtures standing that this one shares.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        if self._process:
            self._stop()

    def _reports(self, item):
        if not self._process:
            self._start(item.session)
        try:
            self._pipe.send(item.nodeid)
            answers = self._pipe.recv()
        except (EOFError, OSError):
            ending = f"The process with the simulated device has ended:\n{self._stop()}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", ending, "call")]
        load = self._config.hook.pytest_report_from_serializable
        return [load(config=self._config, data=answer) for answer in answers]

    def _start(self, session):
        files = sorted({str(item.path) for item in session.items if item.get_closest_marker(MARK)})
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        options = "-q", "-pno:cacheprovider", "--second-device", f"--second-device-pipe={theirs.fileno()}"
        # The second pytest must not take itself for a worker of xdist's, nor start workers of its own.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *files],
                cwd=self._config.rootpath,
                env=variables | {"CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )

    def _stop(self):
        """Returns the end of what the process has printed."""
        with self._pipe, contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.wait()
        self._process = None
        with self._output:
            self._output.seek(0)
            return self._output.read()[-6000:]
