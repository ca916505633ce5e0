"""The start-up hook, `accelerate launch --config`, `hyperacc run` and `hyperacc doctor`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hyperacc.cli import main
from hyperacc.hardware import limits, topology
from hyperacc.startup import launch
from tests.helpers import python, run

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('HA_CONFIG')]))"
BOTH = "distributed_type: 'NO'\nhyperacc:\n  gc: off\nmixed_precision: bf16\n"


@pytest.fixture
def rewrite(monkeypatch):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["accelerate", "launch", *arguments])
        monkeypatch.setattr(os, "environ", dict(os.environ))
        launch.rewrite("accelerate")
        return sys.argv[2:], os.environ.get("HA_CONFIG")

    return call


@pytest.mark.parametrize(
    "flag", [["--config", "a b.yaml"], ["--config=a b.yaml"], ["--config_file", "a b.yaml"]]
)
def test_our_section_is_taken_out_and_the_scripts_own_flag_is_kept(flag, rewrite):
    Path("a b.yaml").write_bytes(BOTH.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments, config = rewrite("--num_processes", "1", *flag, "--cpu", "train.py", "--config", "own.yaml")
    rest = Path(arguments.pop(3))
    assert arguments == ["--num_processes", "1", "--config_file", "--cpu", "train.py", "--config", "own.yaml"]
    assert rest.read_text() == "distributed_type: 'NO'\nmixed_precision: bf16\n"
    assert config == str(Path("a b.yaml").absolute())


def test_accelerate_reads_its_keys_as_it_would_have(rewrite):
    text = """\
hyperacc: {gc: &off off, comm: &comm {preset: rl}}
words: [on, NO, 'NO', !!str yes, y, 010, 0o10, 1e3, 12:30, 2020-01-01, ~, "é"]
debug: *off
deepspeed_config:
  <<: *comm
  empty:
"""
    Path("a.yaml").write_text(text, encoding="utf-8")
    (_, rest, _), _ = rewrite("--config", "a.yaml", "train.py")
    expected = {key: value for key, value in yaml.safe_load(text).items() if key != "hyperacc"}
    assert yaml.safe_load(Path(rest).read_bytes()) == expected


def test_a_file_with_only_our_section(rewrite):
    Path("a.yaml").write_text("hyperacc:\n")
    assert rewrite("--config", "a.yaml", "train.py")[0] == ["train.py"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--config_file", "theirs.yaml", "train.py"],
        ["--config", "theirs.yaml", "train.py"],
        ["--config_file", "gone.yaml", "train.py"],
        ["train.py", "--config", "ours.yaml"],
        ["--cpu", "-m", "package.train", "--config_file", "ours.yaml"],
        ["--config", "ours.yaml", "--help"],
    ],
)
def test_any_other_launch_stays_as_it_was(arguments, rewrite):
    Path("theirs.yaml").write_text("# no hyperacc here\ndistributed_type: 'NO'\n")
    Path("ours.yaml").write_text(BOTH)
    assert rewrite(*arguments) == (arguments, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "a.yaml: cannot read"),
        (BOTH.replace("gc: off", "gcc: off"), "a.yaml, line 3: unknown option 'gcc'"),
        ("hyperacc: [\n", "a.yaml, line 2"),
        ("hyperacc:\nx: &x [*x]\n", "a.yaml, line 2: its aliases expand"),
        pytest.param("#" * 2**21, "larger than 1 MB", id="large"),
    ],
)
def test_a_bad_config_stops_before_any_rank_starts(content, message, rewrite, capsys):
    if content:
        Path("a.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        rewrite("--config", "a.yaml", "train.py")
    assert main(["doctor", "--config", "a.yaml"]) == 2
    assert message in capsys.readouterr().err
    done = run("hyperacc", "run", "--config", "a.yaml", "--", "touch", "started", check=False)
    assert (done.returncode, message in done.stderr, Path("started").exists()) == (2, True, False)


def test_the_real_launcher_as_a_module_and_with_hyperacc_disabled():
    Path("a.yaml").write_text(BOTH)
    Path("show.py").write_text(SHOW)
    arguments = ["--config", "a.yaml", "show.py", "--config", "own"]
    done = run(sys.executable, "-m", "accelerate.commands.launch", *arguments)
    assert json.loads(done.stdout) == [["--config", "own"], str(Path("a.yaml").absolute())]
    assert "RuntimeWarning" not in done.stderr
    done = run("accelerate", "launch", *arguments, env={"HA_DISABLE": "1"})
    assert json.loads(done.stdout) == [["--config", "own"], None]


@pytest.mark.parametrize("asked", [[], ["--num_cpu_threads_per_process", "1"]])
def test_a_cpu_job_gets_its_cores_unless_the_user_chose_one_thread(asked):
    Path("a.yaml").write_text("hyperacc:\n")
    script = "import accelerate, torch\naccelerate.Accelerator(cpu=True).prepare(torch.nn.Linear(1, 1))\n"
    Path("threads.py").write_text(script + "print(torch.get_num_threads())")
    done = run(
        "accelerate", "launch", "--config", "a.yaml", *asked, "threads.py", env={"OMP_NUM_THREADS": None}
    )
    assert "Could not hook" not in done.stderr  # although Accelerate was imported before torch
    cores = len(topology.cores(frozenset(os.sched_getaffinity(0))))
    assert int(done.stdout) == (1 if asked else min(cores, limits.cpu_quota() or cores))


def test_the_hook_imports_nothing_of_ours_elsewhere():
    Path("accelerate_job.py").write_text(
        "import sys; print([m for m in sys.modules if m.startswith('hyperacc')])"
    )
    assert run(sys.executable, "accelerate_job.py", "--config", "x", env={"HA_USE_ALL": "1"}).stdout == "[]\n"
    assert (
        run("hyperacc", "run", "--", "python", "accelerate_job.py", env={"HA_DISABLE": "On"}).stdout == "[]\n"
    )


def test_the_hook_belongs_to_the_distribution_so_that_uninstalling_removes_it():
    from importlib.metadata import files

    assert "hyperacc_startup.pth" in map(str, files("hyperacc"))


def test_run_passes_arguments_as_text_and_the_exit_code():
    words = ["$(touch made)", "a b", "--config", "--"]
    assert json.loads(run("hyperacc", "run", "--", "python", "-c", SHOW, *words).stdout) == [words, None]
    assert run("hyperacc", "run", "sh", "-c", "exit 7", check=False).returncode == 7
    assert run("hyperacc", "run", "--", "no-such-program", check=False).returncode == 127
    assert run("hyperacc", "run", check=False).returncode == 2


def test_run_passes_signals():
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [sys.executable, "-m", "hyperacc.cli", "run", "sh", "-c", script], stdout=-1
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 42


def test_run_leaves_python_without_torch_alone():
    done = run(
        "hyperacc",
        "run",
        "--",
        "python",
        "-c",
        "import gc, sys; print(gc.get_threshold()[0], 'torch' in sys.modules)",
    )
    assert (done.stdout, done.stderr) == (python("import gc; print(gc.get_threshold()[0], False)").stdout, "")


def test_doctor(capsys, monkeypatch):
    Path("a.toml").write_text("gc_gen0 = 7\n")
    monkeypatch.setenv("HA_USE_COMPILE", "0")
    assert main(["doctor", "--json", "--config", "a.toml", "--ranks", "1"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["options"]["gc_gen0"] == {"value": 7, "source": "a.toml, line 1"}
    assert facts["options"]["compile"] == {"value": "off", "source": "HA_USE_COMPILE"}
    assert facts["kernels"]["cpu"].startswith("C++")
    assert not any("error" in section for section in facts.values())
    assert main(["doctor", "--ranks", "4000"]) == 0
    assert "skipped" in capsys.readouterr().out


def test_doctor_opens_with_a_verdict_and_lists_only_what_is_set(capsys, monkeypatch):
    monkeypatch.setenv("HA_GC_GEN0", "77")
    assert main(["doctor"]) == 0
    cpu, fast_at, verdict, *rest = (
        line for line in capsys.readouterr().out.splitlines() if "devices" not in line
    )
    assert topology.cpu_model() in cpu and "GFLOP/s; bfloat16 is" in fast_at and "ready" in verdict
    assert [line.split()[0] for line in rest[rest.index("options") + 1 :]] == ["gc_gen0"]
    monkeypatch.setenv("HA_DISABLE", "1")
    assert main(["doctor", "--all"]) == 0
    printed = capsys.readouterr().out
    assert "needs attention: HA_DISABLE" in printed and "gc_gen1" in printed
