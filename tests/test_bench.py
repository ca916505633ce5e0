import argparse
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import hyperacc
from hyperacc.cli import main
from hyperacc.hardware import devices
from hyperacc.tools.bench import costs, host, operators, steps, suite
from hyperacc.tools.bench.workloads import WORKLOADS
from hyperacc.tools.harness.protocol import Result, TrialError
from tests.helpers import feature, needs, run
from tests.rehearsal import gpu


def test_a_step_and_an_operator_as_a_table_and_as_json():
    options = "--turns", "2", "--contenders", "stock", "callback", "--json", "out.json"
    printed = run("hyperacc", "bench", "tiny", "softmax_focal_loss", *options).stdout
    results = json.loads(Path("out.json").read_text())
    assert [row["contender"] for row in results["steps"]] == ["stock", "callback", "floor"]
    assert results["steps"][0]["speedup"] == 1 and results["steps"][1]["loss_gap"] < 1e-4
    assert results["steps"][0]["all_steps_speedup"] == 1
    assert f"| {results['steps'][1]['all_steps_speedup']:.2f}x |" in printed and "| All steps |" in printed
    (row,) = results["operators"]
    assert 200_000 * 18 * 4 <= row["peak_bytes"] < row["eager_peak_bytes"]
    assert (
        f"| softmax_focal_loss | float32 | {row['seconds'] / 1e-3:.2f} | {row['against_eager']:.2f}x |"
        in printed
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lama"], "Did you mean 'llama'"),
        (["--json", "no/such/out.json"], "cannot write"),
        (["--set", "dropuot=1"], "'dropout'"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_a_missing_library_skips_and_a_failure_fails_without_stopping_the_rest(monkeypatch):
    def measure(name, arguments):
        raise ImportError("no transformers") if name == "rope" else MemoryError("too large")

    monkeypatch.setattr(operators, "measure", measure)
    assert main(["bench", "rope"]) == 0
    assert main(["bench", "rmsnorm", "rope", "--json", "out.json"]) == 1
    results = json.loads(Path("out.json").read_text())
    assert (results["version"], [*results["skipped"]], [*results["failed"]]) == (
        suite.FORMAT_VERSION,
        ["rope"],
        ["rmsnorm"],
    )


@needs("transformers", "5.0")
def test_the_floor_counts_the_products_of_stacked_experts():
    workload, tokens = WORKLOADS["moe"], 8
    flops = steps.count_flops(workload, workload.model(), [t[:1, :tokens] for t in workload.batch()])
    layer = 384 * 2 * (384 + 128) + 384 * 32 + 4 * 3 * 384 * 192  # attention, router, 4 experts
    assert flops == pytest.approx(6 * tokens * (4 * layer + 384 * 8192), rel=0.02)


def test_sft_batches_have_the_lengths_of_the_data_set():
    batches = [WORKLOADS["sft"].batch_at(step) for step in range(17)]
    tokens, labels = (torch.cat([batch[part].flatten() for batch in batches[4:16]]) for part in (0, 1))
    assert [round(100 * float(slots.float().mean())) for slots in (tokens != 0, labels != -100)] == [54, 30]
    assert batches[0][0].shape == batches[16][0].shape == (8, 213)
    # The first row has a prompt of 150 tokens, which is cut, and an answer of 3.
    assert (batches[0][1][0] != -100).nonzero().flatten().tolist() == [128, 129, 130]


@pytest.mark.parametrize(("name", "share"), [("sft_gsm8k", 73), ("grpo", 87), ("glue", 42)])
def test_the_other_batches_have_their_share_of_real_tokens(name, share):
    tokens = torch.cat([WORKLOADS[name].batch_at(step)[0].flatten() for step in range(4, 16)])
    assert round(100 * float((tokens != 0).float().mean())) == share


@pytest.mark.parametrize(
    ("name", "prompts", "length"), [("dpo", [77, 96, 66], 256), ("long_prompt", [1024], 1088)]
)
def test_examples_begin_with_the_same_prompt_and_then_differ(name, prompts, length):
    tokens = WORKLOADS[name].batch_at(0)[0]
    common = (tokens[:4] == tokens[4:]).cumprod(1).sum(1)
    assert tokens.shape == (8, length) and common[: len(prompts)].tolist() == prompts


def test_a_baseline_that_is_not_there_is_named(capsys):
    assert main(["bench", "tiny", "--baseline", "nowhere"]) == 2
    assert "no hyperacc is installed in that folder" in capsys.readouterr().err


def test_sft_lora_trains_only_adapters_and_is_skipped_without_peft(monkeypatch):
    workload = WORKLOADS["sft_lora"]
    model = workload.model()
    workload.loss(model, *(part[:2] for part in workload.batch_at(0))).backward()
    trained = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
    assert len(trained) == 4 * 7 * 2 and all("lora_" in name for name in trained)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["bench", "sft_lora", "--json", "out.json"]) == 0
    assert [*json.loads(Path("out.json").read_text())["skipped"]] == ["sft_lora"]


@pytest.mark.parametrize(("setup", "expected"), [(5, 12 / 16), (0, 12 / 12)])
def test_all_steps_count_the_warm_up_and_set_up_beyond_stocks(setup, expected):
    def result(seconds, setup):
        return Result({}, losses=[1.0] * 6, warm_up=[setup, *seconds[:4]], turns=seconds[4:])

    row = steps._compared(result([7, 1, 1, 1, 1, 1], setup), result([2] * 6, 1), 1)
    assert (row["speedup"], row["all_steps_speedup"]) == (2, expected)


def test_each_contender_has_an_empty_cache_unless_one_is_given(monkeypatch):
    caches = []
    monkeypatch.setenv("HA_CACHE_DIR", "the user's")
    monkeypatch.setattr(
        steps, "Trial", lambda _, variables, *__: caches.append(variables.get("HA_CACHE_DIR"))
    )
    for name, options in (("callback", {}), ("strategy", {}), ("flag", {"cache_dir": "warm"})):
        steps._start(name, {"options": options}, Path())
    assert caches[2] is None and len({*caches, "the user's"}) == 4


def test_a_row_that_release_0_1_0_saved_still_shows():
    row = {"workload": "tiny", "contender": "stock", "seconds": 0.002, "speedup": 1.0, "quartiles": [1, 1]}
    row |= {"peak_bytes": 2**20, "first_turn_seconds": 0.5, "loss_gap": 0.0}
    line = "| tiny | stock | 2.0 | 1.00x | 1.00-1.00 |  | 1 | 0.5 | 0e+00 |  |  |"
    assert suite.table_line("steps", row) == line


def test_a_contender_that_fails_is_named_with_its_output(monkeypatch):
    monkeypatch.setattr(steps.contender, "__name__", "no_such_module")
    with pytest.raises(
        TrialError, match=r"the contender stock ended with:\n.*No module named no_such_module"
    ):
        steps._take_turns(["stock", "callback"], {"options": {}, "turns": 2}, verbose=False)


def test_the_hosts_time_is_that_of_fused_calls_whose_launches_are_stubbed(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(costs, "_CALLS_IN_A_TURN", 2)
    rows = list(costs.host_time(argparse.Namespace(device="cpu", turns=1)))
    assert [row["contender"] for row in rows] == ["stock", "hyperacc"] * 4
    assert all(row["seconds"] > 0 for row in rows)
    assert feature("rmsnorm")["calls"] == feature("rope")["calls"] == 1 + 5 * 2


@pytest.mark.slow
@needs("torch", "2.10")
def test_captured_blocks_are_timed_beside_uncaptured_ones():
    run("hyperacc", "bench", "capture", "--turns", "2", "--json", "out.json")
    rows = [(row["case"], row["contender"]) for row in json.loads(Path("out.json").read_text())["costs"]]
    assert rows == [
        (case, who) for case in ("cold start", "steady step") for who in ("uncaptured", "captured")
    ]


@needs("torch", "2.10")
@pytest.mark.second_device
@pytest.mark.slow
def test_launches_waits_and_host_time_beside_another_release():
    for folder in hyperacc.__path__:
        shutil.copytree(folder, "other/hyperacc", dirs_exist_ok=True)
    # The other release shows itself by what it leaves to torch.
    with open("other/hyperacc/__init__.py", "a") as file:
        file.write("\ndef optimize(target, **options):\n    return target\n")
    options = "--turns", "2", "--baseline", "other", "--json", "out.json"
    printed = run("hyperacc", "bench", "host", *options).stdout
    stock, ours, baseline = rows = json.loads(Path("out.json").read_text())["host"]
    assert [(row["contender"], row["device"]) for row in rows] == [
        (name, "simulated") for name in ("stock", "default set", "baseline")
    ]
    assert 24 * 20 < ours["launches"] < stock["launches"] / 2 and baseline["launches"] == stock["launches"]
    assert (ours["waits"], stock["waits"]) == (1, 2)
    assert ours["against_baseline"] == baseline["seconds"] / ours["seconds"]
    cells = f"{ours['launches']} | {ours['waits']} | {ours['seconds'] / 1e-3:.1f}"
    assert f"| default set | simulated | {cells} |" in printed


def test_without_a_gpu_or_a_checkout_the_host_benchmark_says_what_it_needs(monkeypatch, capsys):
    monkeypatch.setattr(host, "_TESTS", Path("site-packages/tests"))
    assert main(["bench", "host", "--device", "cpu"]) == 1
    assert "needs the simulated device, which only an editable installation has" in capsys.readouterr().err
    with pytest.raises(ImportError, match="simulated device"):  # which a run of every benchmark skips
        next(host.measure("narrow_llama", argparse.Namespace(device="cpu", names=[])))


@gpu.on_device
def test_a_gpus_waits_are_counted_by_its_debug_mode():
    x = torch.ones(2, device=gpu.DEVICE)
    launches, waits, _ = host._on_gpu(devices.adapter(x.device), lambda: (x.sum().item(), x.tolist()))
    assert waits == 2 and (launches > 0 or not gpu.IS_REAL)
    assert not getattr(torch, gpu.DEVICE).get_sync_debug_mode()
