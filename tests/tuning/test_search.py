"""The search's decisions, on simulated jobs whose true speed-ups are known."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperacc.tools.harness.protocol import TrialError
from hyperacc.tools.tune import summary
from tests.tuning.simulation import World, row, verdicts

devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


def true_speedup(world, findings):
    return world.step({}) / world.step(findings.plan)


@devices
def test_it_keeps_what_pays_and_predicts_the_speedup(device):
    world = World({"malloc": 1.4, "optimizer": 1.15, "rope": 1.0, "gc": 1.0}, device=device, jitter=0.01)
    findings = world.tune()
    assert findings.plan == {"malloc": "auto", "optimizer": "auto"}
    assert findings.speedup.value == pytest.approx(true_speedup(world, findings), rel=0.03)
    assert findings.speedup == findings.confirmation.speedup
    assert row(findings, "malloc").speedup.value == pytest.approx(1.4, rel=0.05)
    assert verdicts(findings)["rope"] == "no gain"
    assert world.most_alive == (1 if device == "cuda" else 4)
    assert world.alive == 0


def test_parts_that_take_no_time_get_no_trial():
    world = World({"malloc": 1.4, "optimizer": 1.15, "gc": 1.0})
    findings = world.tune()
    assert row(findings, "gc").comparison is None
    assert row(findings, "dataloader").note == "the step waits 2% for data"
    assert not any("dataloader" in plan for plan in world.started)


@devices
def test_noise_is_rarely_mistaken_for_a_gain(device):
    idle = dict.fromkeys(["malloc", "thp", "rope", "optimizer"], 1.0)
    found = [World(idle, jitter=0.08, seed=seed, device=device).tune(150) for seed in range(30)]
    assert sum(bool(findings.plan) for findings in found) <= 1
    assert summary.headline(next(f for f in found if not f.plan)).startswith("No gain")


@devices
def test_a_layout_that_slows_the_step_is_left_out_and_named(device):
    findings = World({"channels_last": 0.3, "optimizer": 1.2}, device=device).tune()
    assert findings.plan == {"optimizer": "auto"}
    slow = row(findings, "channels_last")
    assert (slow.verdict, slow.note) == ("slower", "the step is faster without it")
    assert slow.speedup.high < 0.4


def test_a_slow_kernel_is_found_behind_a_gain_that_cancels_it():
    assert World({"rmsnorm": 0.8, "malloc": 1.25}).tune().plan == {"malloc": "auto"}


def test_a_lone_slow_kernel_means_no_gain():
    findings = World({"rmsnorm": 0.7}).tune()
    assert (findings.plan, verdicts(findings)["rmsnorm"]) == ({}, "slower")


def test_features_that_need_each_other_or_are_small_stay_together():
    small = dict.fromkeys(["rope", "rmsnorm", "gated_mlp", "fast_gelu", "thp"], 1.012)
    findings = World(small | {("channels_last", "conv"): 1.3}, jitter=0.01).tune()
    assert findings.plan.keys() == {*small, "channels_last", "conv"}


@pytest.mark.parametrize("fault", ["wrong", "crashed", "hung", "out of memory", "reverted"])
def test_a_faulty_feature_is_singled_out_however_fast_it_is(fault):
    findings = World(
        {"rope": 2.0 if fault != "reverted" else 1.0, "malloc": 1.3, "optimizer": 1.2}, {"rope": fault}
    ).tune()
    assert findings.plan == {"malloc": "auto", "optimizer": "auto"}
    assert verdicts(findings)["rope"] == fault


def test_other_random_draws_pass_but_do_not_hide_a_wrong_kernel():
    faults = {"channels_last": "random", "rmsnorm": "wrong", "optimizer": "wrong"}
    findings = World({"channels_last": 1.3, "rmsnorm": 1.2}, faults).tune()
    assert findings.plan == {"channels_last": "auto"}
    assert findings.confirmation.check.derandomized
    assert "gradient norm of one parameter" in row(findings, "rmsnorm").note
    assert verdicts(findings)["optimizer"] == "wrong"


def test_opt_in_features_are_only_suggested():
    findings = World({"dropout": 1.2}, {"dropout": "random"}).tune()
    assert (findings.plan, verdicts(findings)["dropout"]) == ({}, "suggested")
    assert re.search(r"`dropout: on` would add 1\.[12]", summary.text(findings))
    assert verdicts(World({"dropout": 1.2}, {"dropout": "wrong"}).tune())["dropout"] == "wrong"


def test_an_alias_and_a_feature_that_does_nothing_get_no_trial():
    world = World({"malloc": 1.4})
    assert "workers" not in summary.text(world.tune())
    tried = set().union(*world.started)
    assert {"ignored_labels", "shared_prefix", "dropout"} <= tried and "linear_cross_entropy" not in tried


def test_what_auto_declines_is_tried_on_but_never_a_host_setting():
    findings = World({"channels_last": 1.3, "thp": 1.3}, only_on=("channels_last", "thp")).tune()
    assert findings.plan == {"channels_last": "on"}


def test_a_waiting_job_gets_workers_first_and_more_once_it_computes_faster():
    world = World({"malloc": 2.0}, {"dataloader": "random"}, compute=0.05, loading=0.17)
    findings = world.tune()
    assert next(filter(None, world.started)) == {"dataloader": "on", "dataloader_workers": 5}
    assert findings.plan == {"dataloader": "on", "dataloader_workers": 10, "malloc": "auto"}
    assert (
        "draw other random numbers, hold a copy of the dataset and read ahead" in summary.advice(findings)[0]
    )
    assert verdicts(findings)["dataloader_workers=5"] == "dropped"
    assert findings.speedup.value == pytest.approx(true_speedup(world, findings), rel=0.05)


def test_fewer_workers_are_tried_when_memory_runs_out():
    findings = World(compute=0.05, loading=0.3, most_workers=4).tune()
    assert findings.plan["dataloader_workers"] == 4
    assert verdicts(findings)["dataloader_workers=8"] == "out of memory"


def test_workers_that_change_the_samples_are_rejected():
    assert World(faults={"dataloader": "wrong"}, loading=0.3).tune().plan == {}


def test_compilation_says_when_it_pays_for_itself_and_its_modes_are_tried():
    gains = {"compile": 1.25, "compile_mode=reduce-overhead": 1.2}
    findings = World(gains, device="cuda", loading=0.0, jitter=0.005).tune()
    assert findings.plan == {"compile": "on", "compile_mode": "reduce-overhead"}
    steps = re.search(r"takes 20 s and pays for itself after ([\d,]+) steps", row(findings, "compile").note)
    assert int(steps[1].replace(",", "")) == pytest.approx(20 / 0.02, rel=0.1)


def test_compilation_is_not_kept_for_a_job_that_ends_too_soon():
    findings = World({"compile": 1.25}, length=300).tune()
    assert findings.plan == {}
    assert row(findings, "compile").note.endswith("but the job has 300")


@settings(max_examples=30)
@given(st.floats(20, 250), st.booleans(), st.sampled_from(["cpu", "cuda"]))
def test_whenever_it_ends_the_plan_is_right_and_faster(moment, by_signal, device):
    gains = {"malloc": 1.5, "rope": 1.5, "rmsnorm": 0.9, "optimizer": 1.1, "compile": 1.2}
    world = World(
        gains, {"rope": "wrong"}, loading=0.05, device=device, interrupt_at=moment if by_signal else 1e9
    )
    try:
        findings = world.tune(600 if by_signal else moment)
    except TrialError as error:
        assert "Raise --budget" in str(error) and moment < 30
        return
    assert "rope" not in findings.plan
    assert findings.speedup.value == pytest.approx(true_speedup(world, findings), rel=0.15)
    assert findings.plan or moment < 90
    assert all(
        found.change.items() <= findings.plan.items() for found in findings.rows if found.verdict == "kept"
    )
    assert world.alive == 0
    assert world.now < moment + (0 if "compile" not in world.started[-1] else world.compiling) + 8
    assert ("not confirmed" in summary.text(findings)) == bool(findings.plan and not findings.confirmation)
