"""How logged figures and checkpoints are compared, on made-up traces and on real tensors."""

import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc.tools.harness.inside.saves import Saves
from hyperacc.tools.harness.inside.witness import Witness
from hyperacc.tools.harness.protocol import FIGURES, SAMPLES, ControlChannel, Figure, Save, Spec
from hyperacc.tools.verify import names, summary
from hyperacc.tools.verify.figures import samples_per_flip
from hyperacc.tools.verify.judge import judge
from tests.verify.test_judgement import FakeRuns, late_loss, reordered

RESOURCES = """train_runtime eval_samples_per_second train_steps_per_second it/s s/it tokens/sec step_time
stepTime throughput perf/TFLOPS mfu gpu_mem gpu_mem_GB max_memory_allocated eta ETA time/forward data_time
loss_time step_ms eval_model_preparation_time imgs_per_s gpu_util peak_rss elapsed hyperacc/share_skipped
DeviceStatsMonitor.on_train_batch_end/cpu_percent memory_percent"""
RESULTS = """timestep_loss sentiment_acc beta member_recall theta meta_loss time_loss memory_loss speed_mae
ms_ssim second_stage_loss bits_per_byte codebook_utilization lr grad_norm num_tokens epoch frames_seen
timestep s time_series_accuracy"""


def test_times_speeds_and_memory_are_left_out_and_nothing_else():
    assert [name for name in RESOURCES.split() if not names.is_left_out(name)] == []
    assert [name for name in RESULTS.split() if names.is_left_out(name)] == []


@given(st.integers(4, 500), st.floats(0, 1, exclude_max=True), st.sampled_from([1, 100]))
def test_one_flipped_sample_of_a_float32_accuracy_is_recognised(samples, share, whole):
    correct = torch.arange(samples) < int(share * samples)
    a, b = (float(hits.float().mean() * whole) for hits in (correct, correct | correct.roll(1)))
    assert a == b or samples_per_flip("top1", a, b) == samples or (whole == 100 and b <= 1)


class Job(FakeRuns):
    """`figures` gives values by name, and `files` tensors by file. Both take `(on, perturb, start)`."""

    def __init__(self, figures=None, files=None, faults=None):
        super().__init__(faults)
        self.figures, self.files, self.perturb = figures, files, 0

    def result(self, on=()):
        result = super().result(on)
        trace, run = result.traces.get(0), ("gc" in on, self.perturb, self.starts)
        for name, values in (self.figures(*run) if self.figures else {}).items():
            trace.figures += [Figure(at, True, FIGURES, "log", name, v) for at, v in enumerate(values, 1)]
        for file, tensors in (self.files(*run) if self.files else {}).items():
            trace.saves.append(Save(4, file, {name: ("torch.float32", v) for name, v in tensors.items()}))
        return result

    def stock(self, label, steps, perturb=0):
        self.perturb = perturb
        result, self.perturb = super().stock(label, steps, perturb), 0
        return result


def outcome(job):
    verdict = judge(job)
    return summary.to_dict(verdict, []) | {"text": " ".join(summary.text(verdict, []).split())}


@pytest.mark.parametrize(
    ("stock", "accelerated", "reason"),
    [
        (
            [0.5] * 12,
            [0.5] * 3 + [0.61234] * 9,
            "in step 4 on rank 0, the logged figure x is 0.61234, not 0.5",
        ),
        ([0.5] * 12, [0.51] * 12, "x is 0.51, not 0.5"),  # one sample of 100, but in every step
        ([0.5], [0.6], "x is 0.6, not 0.5"),
        ([0.0] * 12, [0.0] * 11 + [1.0], "x is 1, not 0"),
        ([0.5] * 12, [0.5] * 11 + [math.nan], "x is nan, not 0.5"),
        ([math.nan], [math.inf], "x is inf, not nan"),
        ([0.5] * 2, [0.5], "in step 2 on rank 0, only stock has the logged figure x"),
        ([], [0.5], "only the accelerated run has the logged figure x"),
    ],
)
def test_a_figure_that_differs_is_named_and_blamed(stock, accelerated, reason):
    found = outcome(Job(lambda on, *_: {"equal": [1.0] * 12, "x": accelerated if on else stock}))
    assert (found["verdict"], found["culprits"], found["first_difference"]["name"]) == (
        "differs",
        ["gc"],
        "x",
    )
    assert reason in found["reason"]


@pytest.mark.parametrize(
    ("stock", "accelerated"),
    [
        ([math.nan] * 12, [math.nan] * 12),
        ([0.0] * 12, [3e-8] * 12),
        ([2.0] * 12, [2.0001] * 12),
        ([5 / 8] * 12, [5 / 8] * 11 + [6 / 8]),
        ([41 / 64], [42 / 64]),
    ],
)
def test_rounding_in_a_figure_costs_no_further_start(stock, accelerated):
    job = Job(lambda on, *_: {"accuracy": accelerated if on else stock})
    assert (outcome(job)["verdict"], job.starts) == ("same", 3)


@pytest.mark.parametrize("sign", [1, -1])
def test_any_metric_that_rounding_errors_flip_too_is_the_same(sign):
    job = Job(lambda on, perturb, _: {"f1": [0.4371 if on or sign * perturb > 1 else 0.5213]})
    assert outcome(job)["verdict"] == "same"


def test_a_figure_that_stock_does_not_repeat_is_left_out_and_named():
    found = outcome(Job(lambda on, _, start: {"pid": [1e6 + start + 1e5 * on], "loss": [1.0]}))
    assert (found["verdict"], found["differs_between_stock_runs"]) == ("same", ["pid"])
    assert found["quantities"]["logged figures"]["compared"] == 1


def test_the_earlier_of_a_figure_and_a_loss_is_named():
    job = Job(lambda on, *_: {"x": [1.0, 1.0 + 7 * on]}, faults={"gc": late_loss})
    assert outcome(job)["first_difference"] == {"quantity": FIGURES, "name": "x", "step": 2, "rank": 0}


@pytest.mark.parametrize(
    ("accelerated", "reason"),
    [
        ({"b.pt": {"w": [1.0, 2.0, 3.0]}}, None),
        (
            {"b.pt": {"w": [1.1, 2.2, 3.3]}},
            "after step 3 on rank 0, w in the checkpoint a.pt differs by 1.0e-01",
        ),
        ({"b.pt": {"w": [1.0, 2.0, 4.0]}}, "w in the checkpoint a.pt differs by 2.7e-01"),
        ({"b.pt": {"inner.w": [1.0, 2.0, 3.0]}}, "only the accelerated run has inner.w in the checkpoint"),
        ({}, "only stock saves the checkpoint a.pt"),
    ],
)
def test_checkpoints_are_compared_whatever_their_names(accelerated, reason):
    found = outcome(Job(files=lambda on, *_: accelerated if on else {"a.pt": {"w": [1.0, 2.0, 3.0]}}))
    assert found["culprits"] == (["gc"] if reason else []) and (reason or "") in (found["reason"] or "")
    assert "checkpoints" not in found["not_compared"]


def test_a_flipped_sample_may_change_which_model_is_kept():
    job = Job(
        lambda on, *_: {"acc": [(41 + on) / 64]}, lambda on, *_: {"best.pt": {"w": [1.0]}} if on else {}
    )
    found = outcome(job)
    assert found["verdict"] == "same" and "only the accelerated run saves the checkpoint" in found["text"]


def test_what_no_trial_reached_is_said_not_to_be_compared():
    found = outcome(Job(lambda *_: {"loss": [1.0]}))
    assert list(found["not_compared"]) == ["validation", "checkpoints"]
    assert "checkpoints were not compared, because the job saved none in the first 12 steps" in found["text"]


class Workers(FakeRuns):
    """Its workers give other batches, unless each batch is seeded."""

    is_seeded, without = False, ()

    def result(self, on=()):
        result = super().result(on := set(on) - set(self.without))
        if "dataloader" in on:
            result.features["dataloader"] = {"status": "applied", "workers": 2}
            if not self.is_seeded:
                result.traces[0].batches[1] = 2, -1
        if "gc" in on and self.drift and not self.is_seeded:
            result.traces[0].batches[2] = 3, -1
        return result

    def seed_batches(self, is_on):
        self.is_seeded = is_on

    def leave_out(self, *features):
        self.without = features


def test_workers_that_only_draw_other_numbers_are_the_same_and_it_is_said():
    found = outcome(Workers())
    assert (found["verdict"], found["workers_draw_other_numbers"]) == ("same", True)
    assert "draw other random numbers" in found["text"]


def test_workers_do_not_hide_another_order_or_another_feature_s_draws():
    found = outcome(Workers({"dataloader": reordered}))
    assert (found["culprits"], found["workers_draw_other_numbers"]) == (["dataloader"], False)
    found = outcome(Workers(drift=1e-9))
    assert (found["culprits"], found["first_difference"]["quantity"]) == (["gc"], SAMPLES)


def test_the_json_keeps_every_key_of_release_0_1_0():
    found = outcome(FakeRuns())
    keys = """verdict reason culprits flags steps only_gross_errors_after_step ranks quantities speedup
    step_seconds start_up peak_memory_mb acted notes"""
    inner = {
        "speedup": "value low high turns noise",
        "step_seconds": "stock accelerated",
        "start_up": "extra_seconds repaid_from_step",
        "peak_memory_mb": "stock accelerated",
    }
    assert summary.FORMAT_VERSION == 1 and found.keys() >= set(keys.split())
    assert all(found[key].keys() >= set(words.split()) for key, words in inner.items())
    assert found["quantities"]["losses"].keys() >= {"compared", "steps", "same", "difference", "allowed"}


@pytest.fixture
def witness(tmp_path):
    channel = ControlChannel(tmp_path / "trial", Spec())
    yield Witness(channel)
    channel.close()


def test_each_kind_of_number_is_a_figure_as_it_was_when_logged(witness):
    total = torch.tensor(1.0)
    values = {"a": total, "b": {"c": numpy.float32(2), "d": [3, torch.tensor([4])]}, "e": numpy.array([5.0])}
    witness.logged("log", values | {"text": "6", "image": torch.ones(9, 9), "none": None})
    total += 1
    found = {figure.name: figure.value for figure in witness.take()[0]}
    assert found == {"a": 1, "b/c": 2, "b/d[0]": 3, "b/d[1]": 4, "e[0]": 5}


def test_a_save_is_read_from_memory(witness, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    model = torch.nn.Linear(2, 3)
    checkpoint = {"whole": model, "state": [{"step": torch.tensor(7)}], "other": print}
    checkpoint["packed"] = torch.zeros(4, dtype=torch.uint8).view(torch.bits8)
    Saves(witness)._torch_save(torch.save, checkpoint, "a.pt")
    (save,) = witness.take()[1]
    assert save.file == "a.pt" and {name: form for name, (form, _) in save.tensors.items()} == {
        "whole.weight": "torch.float32 of shape [3, 2]",
        "whole.bias": "torch.float32 of shape [3]",
        "state.0.step": "torch.int64 of shape []",
        "packed": "torch.bits8 of shape [4]",
    }
    assert math.hypot(*save.tensors["whole.weight"][1]) == pytest.approx(model.weight.norm().item())
