"""`hyperacc verify` on real processes."""

import json
import sys
from pathlib import Path

import pytest

from hyperacc.cli import main
from tests.helpers import ROOT, needs_known_loop, run, slow

JOB = ROOT / "tests/tuning/job.py"
PYTHON = [sys.executable, JOB]
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", JOB]


def verify(*command, options="rmsnorm: on", steps=12, env=None):
    Path("options.yaml").write_text("hyperacc:\n" + "".join(f"  {line}\n" for line in options.split(", ")))
    flags = "--config=options.yaml", "--json=result.json", *([f"--steps={steps}"] if steps else [])
    done = run("hyperacc", "verify", *flags, "--", *command, env=env, check=False)
    assert Path("result.json").exists(), done.stderr
    return done.returncode, done.stdout, json.loads(Path("result.json").read_text())


@pytest.mark.parametrize(
    ("command", "ranks", "env"),
    [
        ([*TORCHRUN, "plain", "random"], 2, {}),
        slow([*PYTHON, "lightning"], 1, {}),
        slow([*PYTHON, "lightning", "flag"], 1, {"HA_USE_LIGHTNING": "1"}),
        slow([*PYTHON, "lightning", "strategy"], 2, {}),
        slow([*PYTHON, "accelerate", "plugin"], 1, {}),
        slow(["accelerate", "launch", "--config", "options.yaml", JOB, "accelerate"], 1, {}),
        slow([*PYTHON, "trainer"], 1, {}),
        slow([*PYTHON, "plain", "optimize", "two optimizers"], 1, {}),
        slow([*PYTHON, "plain", "auto"], 1, {"HA_USE_ALL": "1"}),
        slow(["hyperacc", "run", "--", *PYTHON, "plain"], 1, {"HA_DATALOADER_WORKERS": "2"}),
    ],
    ids=lambda value: " ".join(Path(word).name for word in value) if isinstance(value, list) else "",
)
def test_a_correct_job_is_the_same_after_three_starts_and_writes_nothing(command, ranks, env):
    status, printed, result = verify(*command, env=env)
    assert (status, result["verdict"], result["ranks"], result["starts"]) == (0, "same", ranks, 3), printed
    assert "rmsnorm" in result["acted"] and printed.startswith("The same: 1")
    assert result["quantities"]["gradients"]["compared"] == 5 * ranks
    assert result["quantities"]["samples"]["compared"] >= 11 * ranks
    assert result["speedup"]["low"] <= result["speedup"]["value"] <= result["speedup"]["high"]
    assert min(result["peak_memory_mb"].values()) > 64
    assert sorted(path.name for path in Path().rglob("*") if path.is_file()) == [
        "options.yaml",
        "result.json",
    ]


SAMPLING_JOB = """
import torch, transformers
sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(6):
    prompts = torch.randint(3, 32, (2, 5))
    tokens = model.generate(prompts, do_sample=True, num_return_sequences=3, max_new_tokens=4)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@needs_known_loop
def test_a_job_whose_equal_prompts_are_prefilled_once_is_the_same():
    Path("job.py").write_text(SAMPLING_JOB)
    status, printed, result = verify(sys.executable, "job.py", options="generate: on", steps=6)
    assert status == 0 and "generate" in result["acted"], printed


GATED_JOB = """
import torch
from tests.invisible.models import Mlp
optimizer = torch.optim.SGD((model := Mlp()).parameters(), 0.01)
for _ in range(6):
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()
"""


def test_a_feature_that_yields_to_hooks_acts_as_it_does_in_the_real_job():
    Path("job.py").write_text(GATED_JOB)
    status, printed, result = verify(sys.executable, "job.py", options="gated_mlp: on", steps=6)
    assert status == 0 and "gated_mlp" in result["acted"], printed


PLANTED = {"wrong": "rmsnorm", "order": "dataloader", "momentum": "channels_last"}


def test_three_planted_faults_are_each_seen_and_each_blamed():
    options = ", ".join(["all: off", "optimizer: on", *(f"{name}: on" for name in PLANTED.values())])
    status, printed, result = verify(*PYTHON, "plain", *PLANTED, options=options, steps=2)
    assert (status, sorted(result["culprits"])) == (1, sorted(PLANTED.values())), printed
    differing = {name for name, found in result["quantities"].items() if not found["same"]}
    assert differing >= {"samples", "settings", "gradients", "buffers"}
    assert all(f"HA_USE_{name.upper()}=0" in printed for name in PLANTED.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("wrong", "the gradient of Model.layers.1.weight differs by 5.0e-02"),
        ("order", "batch 1 holds other samples, or has them in another order"),
        ("momentum", "Model.norm.momentum is 0.11, not 0.1"),
    ],
)
def test_one_planted_fault_is_found_in_the_default_set(trait, reason):
    status, printed, result = verify(*PYTHON, "plain", trait, options="version: 1")
    assert (status, result["flags"]) == (1, [f"HA_USE_{PLANTED[trait].upper()}=0"]), printed
    assert reason in result["reason"]


def test_a_job_that_seeds_itself_anew_differs_from_itself():
    Path("the-end").write_text("an earlier run's")
    status, printed, result = verify(*PYTHON, "plain", "clock", "short", steps=None)
    assert Path("the-end").read_text() == "an earlier run's" and result["sandbox"] == "overlay"
    assert (status, result["verdict"], result["culprits"], result["steps"]) == (
        2,
        "differs from itself",
        [],
        20,
    )
    assert printed.startswith("The job differs from itself") and "`--steps 20` prevents that" in printed


@pytest.mark.slow
def test_other_dropout_masks_are_compared_with_dropout_off():
    status, printed, result = verify(*PYTHON, "plain", "random", options="dropout: on")
    assert (status, result["starts"]) == (0, 5) and "Compared with dropout off" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "./missing"], "cannot run './missing'"),
        (["--", "true"], "did not load hyperacc"),
        (["--", sys.executable, "-c", "pass"], "no step with a torch optimizer"),
        (["--", sys.executable, "-c", "1 / 0"], "crashed as stock (ZeroDivisionError"),
        (["--config", "missing.yaml", "--", "true"], "missing.yaml"),
        (["--json", "no/folder.json", "--", "true"], "cannot write there"),
        ([], "nothing to verify"),
    ],
)
def test_what_cannot_be_compared(arguments, message, capsys):
    assert main(["verify", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_crash_in_the_middle_of_a_turn_is_blamed_on_its_feature():
    code = """if True:
        import os, torch, hyperacc
        optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
        for step in range(500):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            if step == 8 and hyperacc.report().features["optimizer"].enabled:
                os.abort()
    """
    status, printed, result = verify(sys.executable, "-c", code, steps=None)
    assert (status, result["culprits"]) == (1, ["optimizer"]) and "crashed (Aborted)" in printed
