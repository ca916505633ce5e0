"""The sketches against the tensors themselves, and the verdicts on made-up traces."""

import math
import types

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperacc.options import FEATURES
from hyperacc.tools.harness.inside.sketches import checksum, sketch
from hyperacc.tools.harness.protocol import GRADIENTS, SETTINGS, UPDATES, Facts, Result, Trace
from hyperacc.tools.verify import speed, summary
from hyperacc.tools.verify.judge import judge
from hyperacc.tools.verify.runs import Timed


@given(st.sampled_from([1, 7, 32, 33, 1000, 2**19 + 5, 2**20]), st.integers(0, 99), st.booleans())
def test_sketches_are_as_far_apart_as_their_tensors(size, seed, constant):
    generator = torch.Generator().manual_seed(seed)
    a, noise = torch.randn(2, size, generator=generator)
    b = a + 0.01 * (torch.ones(size) if constant else noise)
    assert 0.55 < math.dist(sketch(a), sketch(b)) / float((a.double() - b.double()).norm()) < 1.5


def test_a_sketch_sees_what_a_norm_does_not_and_ignores_the_layout():
    x = torch.randn(8, 4, 6, 6)
    assert sketch(x.contiguous(memory_format=torch.channels_last)) == sketch(x)
    assert all(math.dist(sketch(x), sketch(y)) > x.norm() / 2 for y in (-x, x.flip(0), x.mT))
    assert sketch(torch.empty(0, 3)) == []


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda order: {"x": torch.tensor(order).view(3, 1).expand(3, 4096).bfloat16()},
        lambda order: [(numpy.array([index]), "label") for index in order],
        lambda order: types.SimpleNamespace(texts=[f"text {index}" for index in order]),
    ],
)
def test_a_checksum_follows_the_samples_and_their_order(make, whole):
    sums = [checksum(make(order), whole) for order in ([0, 1, 2], [0, 1, 2], [0, 2, 1], [0, 1, 3])]
    assert sums[0] == sums[1] and len(set(sums)) == 3


class FakeRuns:
    """`faults` gives each feature a function that spoils a result, and `drift` is what rounding does."""

    steps = 12
    load = types.SimpleNamespace(stock_took=lambda seconds: None)

    def __init__(self, faults=None, drift=0.0, again=None, idle=()):
        self.faults, self.drift, self.again, self.idle, self.starts = faults or {}, drift, again, idle, 0

    def result(self, on=()):
        self.starts += 1
        traces = {}
        for rank in range(2):
            state = {SETTINGS: {"norm.momentum": 0.1, "model.timer": self.starts / 7}}
            state |= {quantity: {"w": ([1.0, 2.0, 3.0], 0.0)} for quantity in (GRADIENTS, UPDATES)}
            states = [{quantity: dict(values) for quantity, values in state.items()} for _ in range(5)]
            traces[rank] = Trace([1.0] * 12, [(step, step) for step in range(1, 13)], states)
        acting = {"gc", "rope", "optimizer", *self.faults} - set(self.idle)
        statuses = {f.name: "applied" if f.name in acting else "skipped" for f in FEATURES if f.name in on}
        features = {f.name: {"status": statuses.get(f.name, "off")} for f in FEATURES}
        result = Result({}, warm_up=[0.1] * 5, turns=[0.1] * 7, facts=Facts(report={"features": features}))
        result.traces = traces
        for name in self.faults.keys() & set(on):
            self.faults[name](result)
        return result

    def first_stock(self):
        return self.result()

    def timed(self, first):
        again = self.result()
        if self.again:
            self.again(again)
        return Timed(again, self.accelerated("", 12), list(range(6, 13)), True)

    def stock(self, label, steps, perturb=0):
        scaled(GRADIENTS, 1 + self.drift * perturb)(result := self.result())
        return result

    def accelerated(self, label, steps, without=()):
        return self.result({feature.name for feature in FEATURES} - set(without))


def scaled(quantity, factor, step=1):
    def spoil(result):
        result.traces[1].states[step - 1][quantity]["w"] = [factor, 2 * factor, 3 * factor], 0.0

    return spoil


def reordered(result):
    result.traces[1].batches[9] = 10, 0


def late_loss(result):
    result.traces[0].losses[10] = 1.2


def lost_gradient(result):
    result.traces[0].states[2][GRADIENTS].clear()


def crashed(result):
    result.failure, result.cause, result.traces, result.facts = "crashed", "Segmentation fault", {}, Facts()


@pytest.mark.parametrize("idle", [(), ("conv",)])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (scaled(GRADIENTS, 1.01), "in step 1 on rank 1, the gradient of w differs by 1.0e-02"),
        (scaled(GRADIENTS, math.nan), "the gradient of w is missing, not finite"),
        (scaled(UPDATES, 1.05, step=4), "in step 4 on rank 1, the update of w differs by 5.0e-02"),
        (lost_gradient, "in step 3 on rank 0, the gradient of w is missing"),
        (reordered, "in step 10 on rank 1, batch 10 holds other samples"),
        (late_loss, "in step 11 on rank 0, the loss differs by 2.0e-01"),
        (crashed, "the job crashed (Segmentation fault)"),
    ],
)
def test_each_kind_of_difference_is_blamed_on_its_feature(spoil, reason, idle):
    verdict = judge(FakeRuns({"conv": spoil}, idle=idle))
    result = summary.to_dict(verdict, [])
    assert (result["verdict"], result["flags"], verdict.is_cured) == ("differs", ["HA_USE_CONV=0"], True)
    assert reason in result["reason"] and "The cause is conv" in summary.text(verdict, []).replace("\n", " ")


def test_a_keyword_of_the_script_is_named_in_place_of_a_variable():
    verdict = judge(FakeRuns({"conv": reordered, "rope": reordered}))
    verdict.timed.accelerated.facts.overrides = {"conv": ("on", "keyword")}
    assert sorted(summary.flags(verdict)) == ["HA_USE_ROPE=0", "conv=False in the script"]


def test_a_module_s_own_timer_is_no_difference():
    assert (judge(runs := FakeRuns()).name, runs.starts) == ("same", 3)


def test_rounding_that_the_job_amplifies_widens_the_tolerance_and_is_said():
    verdict = judge(runs := FakeRuns({"conv": scaled(GRADIENTS, 1.1)}, drift=0.08))
    assert (verdict.name, runs.starts) == ("same", 4)
    assert "amplifies rounding errors, so from step 1 on" in " ".join(summary.text(verdict, []).split())
    assert judge(FakeRuns({"conv": scaled(GRADIENTS, 1.1)}, drift=0.01)).name == "differs"


@pytest.mark.parametrize("spoil", [scaled(GRADIENTS, 1.1, step=3), reordered, late_loss])
def test_a_job_that_differs_from_itself_is_never_the_same(spoil):
    assert judge(FakeRuns(again=spoil, drift=1.0)).name == "differs from itself"


@pytest.mark.parametrize(
    ("first_step", "step", "repaid"), [(10.5, 0.5, 20), (1.2, 0.5, 2), (0.9, 0.5, 1), (3, 1.0, None)]
)
def test_the_step_from_which_start_up_is_repaid(first_step, step, repaid):
    stock = Result({}, start_up=4.0, warm_up=[1.0] * 5, turns=[1.0] * 7)
    ours = Result({}, start_up=4.0, warm_up=[first_step] + [step] * 4, turns=[step] * 7)
    measured = speed.measure(stock, Timed(stock, ours, list(range(6, 13)), True))
    assert (measured.speedup.value, measured.repaid_from) == (pytest.approx(1 / step), repaid)


def test_a_difference_that_does_not_recur_is_blamed_on_no_feature():
    once = iter([reordered])
    verdict = judge(FakeRuns({"conv": lambda result: next(once, id)(result)}))
    assert (verdict.name, verdict.culprits) == ("differs", []) and "did not recur" in summary.text(
        verdict, []
    )
