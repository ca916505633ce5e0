import argparse
import copy
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import hyperacc
from hyperacc.cli import main
from hyperacc.hardware import devices
from hyperacc.tools.bench import costs, expert, host, mkl, operators, steps, suite, tables
from hyperacc.tools.bench.workloads import FINE_TUNING, WORKLOADS
from hyperacc.tools.harness.protocol import Result
from tests import second_device
from tests.helpers import close, feature, needs, python, run, slow
from tests.rehearsal import gpu


def test_a_step_and_an_operator_as_a_table_and_as_json():
    options = "--turns", "2", "--contenders", "stock", "callback", "--json", "out.json"
    printed = run("hyperacc", "bench", "tiny", "softmax_focal_loss", *options).stdout
    results = json.loads(Path("out.json").read_text())
    assert [row["contender"] for row in results["steps"]] == ["stock", "callback", "floor"]
    assert results["steps"][0]["speedup"] == 1 and results["steps"][1]["loss_gap"] < 1e-4
    assert results["steps"][0]["all_steps_speedup"] == 1
    assert "optimizer" in results["steps"][1]["acted"] and not results["steps"][0]["acted"]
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
    line = "| tiny | stock | 2.0 | 1.00x | 1.00-1.00 |  | 1 |  | 0.5 | 0e+00 |  |  |"
    assert tables.line("steps", row) == line


def test_a_contender_that_fails_is_named_with_its_output(monkeypatch):
    monkeypatch.setattr(steps.contender, "__name__", "no_such_module")
    assert main(["bench", "tiny", "--contenders", "callback", "--json", "out.json"]) == 1
    failure = json.loads(Path("out.json").read_text())["failed"]["tiny"]
    assert re.search(r"the contender stock ended with:\n.*No module named no_such_module", failure)


@pytest.mark.parametrize("on_host", [True, False])
def test_a_failing_rival_costs_only_its_own_row_and_a_gpu_runs_one_at_a_time(on_host, monkeypatch):
    groups, saved = [], []

    def take_turns(names, settings, verbose):
        groups.append(names)
        saved.append(len(json.loads(Path("out.json").read_text())["steps"]))
        timed = {"stock": 6.0, "callback": 2.0}
        return {
            name: Result({}, losses=[1.0], warm_up=[1.0] * 5, turns=[timed[name]] * 2)
            if name in timed
            else f"{name} broke"
            for name in names
        }

    monkeypatch.setattr(steps, "_take_turns", take_turns)
    monkeypatch.setattr(steps, "_floor", lambda *_: 0.01)
    monkeypatch.setattr(steps.contender, "in_new_process", lambda function, *given: function(*given))
    monkeypatch.setattr(devices.Cpu, "is_host", on_host)
    assert main(
        ["bench", "tiny", "--device", "cpu", "--contenders", "compile", "callback", "--json", "out.json"]
    )
    results = json.loads(Path("out.json").read_text())
    speedups = {row["contender"]: row["speedup"] for row in results["steps"]}
    assert speedups == pytest.approx({"stock": 1, "callback": 3, "floor": 6})
    assert results["failed"] == {"tiny": "compile broke"}
    assert groups == (
        [["stock", "compile", "callback"]] if on_host else [["stock"], ["compile"], ["callback"]]
    )
    assert on_host or saved == [0, 1, 1], "a run that is cut off keeps the rows so far"


def loss_and_gradients(model, loss_of, batch):
    torch.manual_seed(0)  # for `generate`
    loss = loss_of(model, *batch)
    return [loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]


@needs("transformers", "5.0")
@pytest.mark.parametrize(
    "name", ["sft_miniature", "grpo", "dpo", *map(slow, ("sft_lora", "long_prompt", "grpo_generate", "mlm"))]
)
def test_the_experts_rewrite_has_stocks_loss_and_gradients(name):
    workload = WORKLOADS[name]
    model, batch = workload.model(), workload.batch_at(1)
    if name == "dpo":  # or every answer would score zero
        model.reference.lm_head.weight.mul_(1.1)
    rewritten = copy.deepcopy(model)
    expert.turn_off_checkpoints(rewritten)
    actual = loss_and_gradients(rewritten, expert.rewrite(name, rewritten), batch)
    for ours, stocks in zip(actual, loss_and_gradients(model, workload.loss, batch), strict=True):
        close(ours, stocks, 2e-4)


@needs("torch", "2.11")
@pytest.mark.second_device
def test_on_a_gpu_the_expert_attends_in_one_call_for_each_layer():
    workload = WORKLOADS["sft_miniature"]
    with torch.device(second_device.KIND):
        model = workload.model()
    batch, rewritten = [t.to(second_device.KIND) for t in workload.batch()], copy.deepcopy(model)
    in_bfloat16 = torch.autocast(second_device.KIND, torch.bfloat16)
    with second_device.watch() as seen:
        actual = loss_and_gradients(rewritten, in_bfloat16(expert.rewrite("sft_miniature", rewritten)), batch)
    assert seen.launches["varlen_attention"] == 2 and not seen.launches["attention"]
    for ours, stocks in zip(actual, loss_and_gradients(model, workload.loss, batch), strict=True):
        close(ours, stocks, 5e-2)


def test_the_large_model_has_llamas_size_and_runs_only_by_name():
    with torch.device("meta"):
        model = WORKLOADS["sft_1b"].model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_235_814_400
    assert all(("steps", "sft_1b") not in suite._chosen(names) for names in ([], ["steps"]))
    assert suite._chosen(["sft_1b"]) == [("steps", "sft_1b")]


def test_peers_run_only_where_they_can(monkeypatch):
    monkeypatch.setattr(steps.importlib.util, "find_spec", lambda name: True)
    assert all(steps._peers(name, on_host=True) == ["trl"] for name in FINE_TUNING)
    assert steps._peers("sft", on_host=False) == ["trl", "liger"]
    assert steps._peers("dpo", on_host=False) == ["liger"] and not steps._peers("resnet50", on_host=False)


MKLS_CODE_PATH = """
    import os, subprocess, sys
    from hyperacc.tools.bench import mkl
    os.environ["MKL_VERBOSE"] = "1"
    product = "import torch; torch.ones(64, 64) @ torch.ones(64, 64)"
    with mkl.fast_path():
        subprocess.run([sys.executable, "-c", product], env=mkl.as_installed(os.environ))
        subprocess.run([sys.executable, "-c", product])
        exec(product)
    assert not mkl.is_preloaded()
"""


@pytest.mark.skipif(not mkl.has_slow_path(), reason="MKL has its slow path only on AMD and Hygon")
def test_mkl_itself_says_that_it_takes_the_fast_path():
    banners = [line for line in python(MKLS_CODE_PATH).stdout.splitlines() if " for Intel(R) " in line]
    assert ["Advanced Vector Extensions" in banner for banner in banners] == [False, True, True]


def test_only_the_slow_contenders_lose_the_preloaded_library(monkeypatch):
    started = {}
    monkeypatch.setenv("LD_PRELOAD", f"/somewhere/{mkl._LIBRARY} /the/users.so")
    monkeypatch.setattr(
        steps,
        "Trial",
        lambda command, variables, *_: (json.loads(command[-1])["name"], variables["LD_PRELOAD"]),
    )
    arguments = argparse.Namespace(device="cpu", baseline=None, contenders=["slow-mkl", "callback"])
    for name in steps._names("tiny", arguments):
        contender, preloaded = steps._start(name, {"options": {}}, Path())
        started[name] = contender, len(preloaded.split())
    assert started == {
        "stock": ("stock", 2),
        "stock-slow-mkl": ("stock", 1),
        "callback-slow-mkl": ("callback", 1),
        "callback": ("callback", 2),
    }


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
