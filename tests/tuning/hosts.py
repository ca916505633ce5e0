"""Hosts that offer one kind of sandbox or another."""

import os
from pathlib import Path

import pytest

from hyperacc.tools.harness import sandbox


def sandbox_or_skip(kind, folder):
    try:
        return kind(folder)
    except sandbox.Unavailable as reason:
        if os.environ.get("CI"):  # a fault in the sandbox must not look like a host that lacks it
            raise
        pytest.skip(f"this host has no {kind.name}: {reason}")


def refuse_namespaces(folder, monkeypatch):
    """Puts an `unshare` on the path that answers as it does in a container with default settings."""
    program = Path(folder, "unshare")
    program.write_text("#!/bin/sh\necho 'unshare: unshare failed: Operation not permitted' >&2\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
