from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ConfigError
from hyperacc.options import resolve

JOB = """
[job]
dump_folder = "./out"
description = "Llama 3"
[profiling]
enable_profiling = true
profile_freq = 100
profile_ranks = [0, 2]
a_key_of_a_later_release = 1
[comm]
trace_buf_size = 2000
mode = "default"
[optimizer]
name = "AdamW"
[compile]
enable = false
[training]
steps = 10
"""


def read(name, text, **environ):
    Path(name).write_text(text)
    return resolve(config=name, environ=environ)


def test_a_torchtitan_job_file_works_unchanged():
    options = read("job.toml", JOB)
    keys = ("job.dump_folder", "profiling.profile_freq", "profiling.profile_ranks", "comm.trace_buf_size")
    assert [options[key] for key in keys] == ["./out", 100, [0, 2], 2000]
    assert (options["compile"], options["comm.train_timeout_seconds"], options.warnings) == ("auto", None, ())
    assert read("job.toml", JOB + "[hyperacc.comm]\ntrace_buf_size = 7")["comm.trace_buf_size"] == 7
    [warning] = read("job.toml", JOB.replace("profile_freq", "profile_frq")).warnings
    assert "line 7" in warning and "profiling.profile_freq" in warning


@pytest.mark.parametrize(
    "text",
    [
        "gc: off\nProfiling:\n  Profile-Freq: 5\n",
        "gc: off\njob: {dump_folder: x}\nprofiling: {profile_freq: 5}\n",
        "hyperacc:\n  gc: off\n  profiling:\n    profile_freq: 5\n",
        "hyperacc:\n  gc: off\nprofiling:\n  profile_freq: 5\n",
    ],
)
def test_a_section_stands_wherever_options_do(text):
    options = read("a.yaml", text)
    assert (options["gc"], options["profiling.profile_freq"]) == ("off", 5)


def test_precedence_goes_key_by_key():
    Path("job.toml").write_text(JOB)
    environ = {"HA_PROFILING_PROFILE_FREQ": "50", "HA_COMM_TRACE_BUF_SIZE": "1", "HA_COMM_PRESET": "RL"}
    options = resolve({"comm": {"trace_buf_size": 9}}, "job.toml", environ=environ)
    keys = ("comm.trace_buf_size", "comm.preset", "profiling.profile_freq", "profiling.enable_profiling")
    assert [options[key] for key in keys] == [9, "rl", 50, True]
    assert not resolve({"comm": {"trace_buf_size": 9}}, environ={"HA_DISABLE": "1"}).active


@given(st.sets(st.integers(0, 999), min_size=1), st.sampled_from([",", ", ", " "]), st.booleans())
def test_ranks_in_a_variable(ranks, comma, brackets):
    text = comma.join(map(str, ranks))
    environ = {"HA_PROFILING_PROFILE_RANKS": f"[{text}]" if brackets else text}
    assert resolve(environ=environ)["profiling.profile_ranks"] == sorted(ranks)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"profiling": True}, "profiling cannot be True"),
        ({"profile_freq": 3}, "belongs in the section `profiling`"),
        ({"comm": {"trace_buf": 3}}, "Did you mean 'trace_buf_size'"),
        ({"comm": {"save_traces_file_prefix": "../x"}}, "without a folder"),
        ({"profiling": {"profile_ranks": [-1, 2]}}, "list of ranks"),
        ({"profiling": {"enable_profiling": 1, "profile_freq": 3}}, "at least profiler_warmup = 3"),
        ({"profiling": {"enable_profiling": 1, "profile_step_end": 3}}, "needs a profile_step_start"),
        ({"profiling": {"enable_profiling": 1, "profile_step_start": 3, "profile_step_end": 3}}, "above"),
    ],
)
def test_bad_sections_are_refused(keywords, message):
    with pytest.raises(ConfigError, match=message):
        resolve(keywords, environ={})


@pytest.mark.parametrize("head", ["", "hyperacc:\n"])
def test_the_version_of_a_file(head):
    assert read("a.yaml", f"{head}  version: 1\n  gc: off\n")["gc"] == "off"
    with pytest.raises(ConfigError, match="written by a newer hyperacc"):
        read("a.yaml", f"{head}  an_option_to_come: 1\n  version: 2\n")
    with pytest.raises(ConfigError, match="version must be"):
        read("a.yaml", f"{head}  version: one\n")


def test_another_programs_version_is_not_ours():
    assert read("a.yaml", "version: 3\nhyperacc:\n  gc: off\n")["gc"] == "off"
