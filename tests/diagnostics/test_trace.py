"""`hyperacc trace` on dumps as NCCL and HCCL write them, and on damaged ones."""

import os
import pickle
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hyperacc.cli import main

STEP = [("all_reduce", 3, 10), ("all_gather", 5, 20)]


def dump(calls, size=4, group="0", library="nccl", state="completed", **extra):
    entries = [
        {
            "record_id": number,
            "process_group": (group, ""),
            "collective_seq_id": number + 1,
            "profiling_name": library and f"{library}:{operation}",
            "input_sizes": [[elements]],
            "input_dtypes": ["Float"],
            "state": state if number == len(calls) - 1 else "completed",
            "frames": [
                {"name": operation, "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 1},
                {"name": "step", "filename": "train.py", "line": line},
            ],
        }
        for number, (operation, elements, line) in enumerate(calls)
    ]
    members = {group: {"ranks": str(size if isinstance(size, list) else list(range(size)))}}
    return pickle.dumps({"version": "2.4", "pg_config": members, "entries": entries, **extra})


@pytest.fixture
def trace(capsys):
    def call(files, *arguments, code=0):
        Path("dumps").mkdir(exist_ok=True)
        for name, data in files.items():
            Path("dumps", name if isinstance(name, str) else f"rank_{name}").write_bytes(data)
        assert main(["trace", "dumps", *arguments]) == code
        return "".join(capsys.readouterr())

    return call


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 3), st.integers(0, 5), st.sampled_from(["nccl", "gloo", ""]))
def test_any_rank_that_stops_anywhere_is_named(trace, rank, done, library):
    calls = STEP * 3
    files = {r: dump(calls[: done + (r != rank)], library=library) for r in range(4)}
    said = trace(files | {"rank_0_py_traceback": b"text"})
    operation, _, line = calls[done]
    assert said.startswith(f"Rank {rank} did not join {operation} #{done + 1} of the default group")
    assert f"train.py:{line} in step" in said


def test_sizes_that_differ(trace):
    said = trace({r: dump([*STEP, ("all_reduce", 4 if r == 2 else 3, 10)]) for r in range(4)})
    assert said.splitlines()[:3] == [
        "Sizes or types differ in collective #3 of the default group, on rank 2:",
        "  ranks 0-1,3: all_reduce(Float[3]) at train.py:10 in step",
        "  rank 2: all_reduce(Float[4]) at train.py:10 in step",
    ]


def test_uneven_exchanges_and_calls_from_other_lines_are_no_fault(trace):
    assert "agree" in trace({r: dump([("all_to_all", r, 1), ("broadcast", 1, r)]) for r in range(4)})


def test_a_skipped_call_that_looks_like_the_next(trace):
    step = [("all_reduce", 3, 10), ("all_reduce", 3, 20)]
    said = trace({0: dump(step * 2 + step[1:], 2), 1: dump(step * 3, 2)})
    assert said.startswith("Rank 0 skipped all_reduce #5")


def test_a_subgroup_and_a_call_that_one_device_has_not_reached(trace):
    states = {1: "started", 3: "scheduled"}
    said = trace({r: dump(STEP, [1, 3], "2", state=state) for r, state in states.items()})
    assert said.startswith("Rank 3 did not join all_gather #2 of group 2 (ranks 1,3)")


def test_missing_truncated_and_stale_files(trace):
    def ours(started):
        facts = {"world_size": 4, "reason": "x\x1b[2J", "step": 1, "stacks": {}}
        return dump(STEP, hyperacc=facts | {"started": started, "time": started + 5})

    said = trace({0: ours(100), 1: ours(100)[:-9], 2: ours(10)})
    assert said.startswith("Ranks 1-3 left no usable dump") and "\x1b" not in said
    assert "rank_1 is truncated" in said and "rank_2 is from an earlier run" in said


def test_a_pickle_runs_nothing(trace):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("made",)

    assert "not plain data" in trace({0: pickle.dumps(Code())}, code=1)
    assert not Path("made").exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(dump(STEP)) - 1), st.binary(max_size=2))
def test_damage_anywhere_is_survived(trace, position, junk):
    whole = dump(STEP, 2)
    assert "Read the dumps of" in trace({0: whole, 1: whole[:position] + junk + whole[position + 1 :]})


def test_folders_and_prefixes(trace, capsys):
    assert main(["trace", "gone"]) == 2 and "gone: cannot read" in capsys.readouterr().err
    assert "holds no dumps" in trace({}, code=2)
    assert "--prefix" in trace({"a0": dump(STEP, 1), "run7_0": dump(STEP, 1)}, code=2)
    assert "1 of 1" in trace({}, "--prefix", "run7_")
