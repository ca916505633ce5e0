"""One run of `hyperacc verify`, from its arguments to its exit status."""

import argparse
import contextlib
import json
import signal
import sys
import time
from typing import Any

from hyperacc.options import resolve
from hyperacc.tools.harness import sandbox, saving
from hyperacc.tools.harness.protocol import TrialError
from hyperacc.tools.harness.trial import recording_variables
from hyperacc.tools.verify import summary
from hyperacc.tools.verify.judge import DIFFERS, SAME, judge
from hyperacc.tools.verify.runs import Runs

_STATUS = {SAME: 0, DIFFERS: 1}
_NOT_COMPARED = 2


def run(command: list[str], arguments: argparse.Namespace) -> int:
    resolve(config=arguments.config, environ=recording_variables())
    if arguments.json is not None:
        saving.check_writable(arguments.json)
    started = time.monotonic()

    def say(event: str) -> None:
        with contextlib.suppress(OSError):
            print(f"[{time.monotonic() - started:4.0f} s] {event}", file=sys.stderr, flush=True)

    runs: Runs | None = None

    def save(found: dict[str, Any]) -> None:
        if arguments.json is not None:
            starts = runs.starts if runs else 0
            record = {"version": summary.FORMAT_VERSION, "command": command, "starts": starts} | found
            saving.write(arguments.json, (json.dumps(record, indent=2) + "\n").encode())

    try:
        with sandbox.best(arguments.allow_writes) as chosen:
            say(chosen.description)
            runs = Runs(command, arguments.steps, arguments.config, chosen, say)
            verdict = judge(runs)
            verdict.why_unsaved, verdict.why_unfinished = runs.why_unsaved, runs.why_unfinished
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except TrialError as error:
        print(f"hyperacc: {error}", file=sys.stderr)
        save({"verdict": "not compared", "reason": str(error)})
        return _NOT_COMPARED
    warnings = runs.load.warnings(verdict.speed.noise) if verdict.speed else []
    save(summary.to_dict(verdict, warnings) | {"sandbox": chosen.name})
    with contextlib.suppress(BrokenPipeError):  # the status must still tell the verdict
        print(summary.text(verdict, warnings).encode(errors="backslashreplace").decode(), flush=True)
    return _STATUS.get(verdict.name, _NOT_COMPARED)
