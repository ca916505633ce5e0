"""A `hyperacc:` section in Accelerate's own config files, with the real `accelerate` commands."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config import config_args

from hyperacc.options import resolve
from hyperacc.startup import launch
from hyperacc.startup.shared_file import SharedFile
from tests.helpers import run, slow

THEIRS = "distributed_type: 'NO'\nmixed_precision: bf16\nuse_cpu: true\n"
OURS = "# for speed\nhyperacc:\n  gc: on  # it helps\n  gc_gen0: 01234\n"
#: Prints what Accelerate has passed on, and the threshold that `gc` sets once it has a model.
JOB = """
import gc, json, os, torch
torch.nn.Linear(1, 1)(torch.ones(1))
print(json.dumps([os.environ["ACCELERATE_MIXED_PRECISION"], gc.get_threshold()[0] == 1234]))
"""


@pytest.fixture
def default(monkeypatch):
    """The path of Accelerate's default file, which has both parts."""
    path = Path("hf home/accelerate/default_config.yaml").absolute()
    path.parent.mkdir(parents=True)
    path.write_text(OURS + THEIRS)
    monkeypatch.setenv("HF_HOME", str(path.parents[1]))
    Path("job.py").write_text(JOB)
    return path


@pytest.mark.parametrize(
    "launcher",
    [
        ["accelerate", "launch"],
        slow(["accelerate-launch"]),
        slow([sys.executable, "-m", "accelerate.commands.launch"]),
        slow([sys.executable, "-maccelerate.commands.accelerate_cli", "launch"]),
        slow(["hyperacc", "run", "--", "accelerate", "launch"]),
    ],
)
def test_a_plain_launch_applies_both_parts_of_the_default_file(launcher, default):
    assert json.loads(run(*launcher, "job.py").stdout) == ["bf16", True]
    assert default.read_text() == OURS + THEIRS


@pytest.mark.slow
def test_the_default_file_is_found_under_xdg_cache_home(default):
    default.parents[1].rename("huggingface")
    done = run("accelerate", "launch", "job.py", env={"HF_HOME": None, "XDG_CACHE_HOME": os.getcwd()})
    assert json.loads(done.stdout) == ["bf16", True]


@pytest.mark.slow
def test_a_disabled_launch_ignores_even_a_bad_option(default):
    default.write_text(OURS + "  gcc: on\n" + THEIRS)
    assert json.loads(run("accelerate", "launch", "job.py", env={"HA_DISABLE": "1"}).stdout) == [
        "bf16",
        False,
    ]
    done = run("accelerate", "launch", "job.py", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{default}, line 5: unknown option 'gcc'" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_default_file_with_only_our_section_is_no_file_to_accelerate(default):
    default.write_text(OURS)
    assert json.loads(run("accelerate", "launch", "job.py").stdout) == ["no", True]
    assert "Not found" in run("accelerate", "env").stdout.splitlines()[-1]
    assert "none of Accelerate's" in run("accelerate", "config", "update", check=False).stderr
    assert default.read_text() == OURS


@pytest.mark.slow
def test_a_file_with_only_our_options_leaves_accelerate_its_default_file(default):
    Path("a.yaml").write_text("hyperacc: {gc: off}")
    assert json.loads(run("accelerate", "launch", "--config", "a.yaml", "job.py").stdout) == ["bf16", False]


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["job.py", "--config", "theirs.yaml"], {}, "default_config.yaml"),
        (["--cpu", "job.py"], {}, "default_config.yaml"),
        (["job.py"], {"HA_CONFIG": "ours.yaml"}, "ours.yaml"),
        (["--config", "ours.yaml", "job.py"], {}, "ours.yaml"),
        (["--config_file", "theirs.yaml", "job.py"], {}, ""),
        (["job.py"], {"HA_DISABLE": "1"}, ""),
    ],
)
def test_which_file_the_ranks_get(arguments, variables, expected, default, monkeypatch):
    Path("ours.yaml").write_text(OURS)
    Path("theirs.yaml").write_text(THEIRS)
    monkeypatch.setattr(config_args, "default_yaml_config_file", str(default))
    monkeypatch.setattr(sys, "argv", ["accelerate", "launch", *arguments])
    monkeypatch.setattr(os, "environ", os.environ | variables)
    launch.rewrite("accelerate")
    assert Path(os.environ.get("HA_CONFIG", "")).name == expected
    assert ("HYPERACC_LAUNCHED" in os.environ) == bool(expected)


@pytest.mark.parametrize("named", [False, slow(True)])
def test_env_shows_accelerates_part_even_when_hyperacc_is_disabled(named, default):
    flag = ["--config_file", default.rename("a.yaml")] if named else []
    assert "- mixed_precision: bf16" in run("accelerate", "env", *flag, env={"HA_DISABLE": "1"}).stdout


@pytest.mark.parametrize("command", [["accelerate", "config"], slow(["accelerate-config"])])
def test_config_update_keeps_the_section_as_it_was_typed(command, default):
    Path("stock.yaml").write_text(THEIRS)
    config_args.load_config_from_file("stock.yaml").to_yaml_file("stock.yaml")
    default.chmod(0o640)
    run(*command, "update")
    assert default.read_text() == Path("stock.yaml").read_text() + OURS
    assert default.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_config_update_keeps_the_section_and_the_numbers_of_a_json_file():
    Path("a.json").write_text(
        '{"distributed_type": "NO", "deepspeed_config": {"gradient_clipping": 1e-3}, "hyperacc": {"gc": 1}}'
    )
    run("accelerate", "config", "update", "--config_file", "a.json")
    updated = json.loads(Path("a.json").read_text())
    assert (updated["hyperacc"], updated["num_processes"]) == ({"gc": 1}, 1)
    assert updated["deepspeed_config"] == {"gradient_clipping": 0.001}


@pytest.mark.slow
def test_accelerates_own_test_passes(default):
    default.write_text(OURS + THEIRS.replace("bf16", "'no'"))
    assert "Test is a success" in run("accelerate", "test").stdout


@pytest.mark.parametrize(
    "text",
    [
        "debug: true\nhyperacc:\n  gc_gen0: 010\nuse_cpu: true\ncomm:\n  preset: rl",
        "%YAML 1.1\n---\ndebug: true\nHyperAcc: {gc_gen0: 10, comm: {preset: rl}}\n...\n",
        "{debug: true, hyperacc: {gc_gen0: 010}, comm: {preset: rl}}",
        "  debug: true\n  hyperacc:\n    gc_gen0: 10\n    comm: {preset: rl}\n",
        "num_processes: &ten 10\nhyperacc: {gc_gen0: *ten, comm: {preset: rl}}\n",
    ],
)
def test_our_part_survives_a_rewrite_in_any_layout(text):
    Path("a.yaml").write_text(text)
    Path("a.yaml").write_text(SharedFile("a.yaml").joined_with(THEIRS))
    options = resolve(config="a.yaml", environ={})
    assert (options["gc_gen0"], options["comm.preset"]) == (10, "rl")
    assert yaml.safe_load(Path(SharedFile("a.yaml").copy_for_accelerate()).read_text()) == yaml.safe_load(
        THEIRS
    )
