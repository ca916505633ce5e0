"""Speed-up intervals, schedules and the tolerance of the check."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hyperacc.runtime import timing
from hyperacc.tools.harness import schedule
from hyperacc.tools.harness.protocol import Facts, Result
from hyperacc.tools.tune import checking


@pytest.mark.parametrize("count", [6, 7, 9, 15, 24, 54, 200])
def test_the_interval_is_the_sign_tests(count):
    ratios = [random.Random(index).lognormvariate(0.2, 0.3) for index in range(count)]
    found = timing.compare(ratios, [1.0] * count)
    assert (found.low, found.high) == pytest.approx(
        tuple(stats.quantile_test(ratios).confidence_interval(0.95))
    )


def test_it_covers_the_truth_despite_drift_and_pauses():
    generator, covered = random.Random(0), 0

    def measured(seconds):
        return seconds * generator.lognormvariate(0, 0.05) * (5 if generator.random() < 0.1 else 1)

    for _ in range(500):
        load = [generator.uniform(1, 3) for _ in range(15)]
        found = timing.compare([measured(1.2 * x) for x in load], [measured(x) for x in load])
        covered += found.low <= 1.2 <= found.high
    assert covered >= 470


def test_a_gain_must_beat_both_kinds_of_noise():
    assert timing.Speedup(1.05, 1.01, 1.1).is_gain(0.02)
    assert not timing.Speedup(1.05, 0.99, 1.1).is_gain(0.02)
    assert not timing.Speedup(1.05, 1.04, 1.06).is_gain(timing.noise_of(timing.Speedup(0.94, 0.9, 1.0), True))
    assert timing.noise_of(timing.Speedup(1.03, 1.02, 1.04), took_turns=False) == pytest.approx(0.06)


def test_payback():
    assert timing.payback(30, 1.0, timing.Speedup(2, 2, 2)) == 60
    assert timing.payback(30, 1.0, timing.Speedup(0.9, 0.9, 0.9)) is None


@given(st.floats(1e-5, 100), st.integers(11, 500), st.integers(0, 64), st.none() | st.integers(1, 999))
def test_a_schedule_has_enough_turns_within_the_steps(seconds, steps, workers, epoch):
    found = schedule.schedule(seconds, steps, [0, workers], epoch)
    assert found.turns >= timing.LEAST_TURNS and found.steps_after(found.turns) <= steps


def test_a_turn_holds_whole_bursts_of_workers_and_whole_short_epochs():
    assert schedule.schedule(0.03, 960, [0, 6], 10_000) == schedule.Schedule(12, 12, 79)
    assert schedule.schedule(0.03, 96, [0, 4], 10).turn == 10


def trial(losses=(2.0, 1.0), norms=((4.0, 0.1, 1e-9),) * 2, precision="float32"):
    return Result(
        {}, losses=list(losses), norms=list(map(list, norms)), facts=Facts(precisions=["float32", precision])
    )


def problem(other, stock=None, repeat=None):
    stock = stock or trial()
    return checking.compare(stock, other, checking.tolerances(stock, [repeat or stock])).cause


def test_the_floor_follows_the_coarsest_precision():
    assert problem(trial((2.0, 1.00005))) == ""
    assert problem(trial((2.0, 1.005))) == "the loss differs by 5.0e-03 in step 2, and 1.0e-04 is allowed"
    assert problem(trial((2.0, 1.005)), trial(precision="bfloat16")) == ""


def test_stocks_own_drift_widens_the_tolerance_from_that_step_on():
    assert problem(trial((2.0, 1.02)), repeat=trial((2.0, 0.99))) == ""
    assert "step 1" in problem(trial((2.02, 1.0)), repeat=trial((2.0, 0.99)))


def test_a_small_parameters_gradient_counts_but_rounding_noise_does_not():
    assert "one parameter" in problem(trial(norms=[(4.0, 0.105, 1e-9)] * 2))
    assert problem(trial(norms=[(4.0, 0.1, 5e-9)] * 2)) == ""


def test_values_that_are_missing_or_not_finite():
    assert problem(trial((2.0, math.nan)))
    assert problem(trial((2.0, 1.0, math.inf))) == "the loss is not finite"
    assert problem(trial((2.0,)))
    assert problem(trial(norms=[(4.0, 0.1)] * 2))
    overflowed = trial(norms=[(math.inf, 0.1, 0.0), (4.0, 0.1, 0.0)])  # as under a gradient scaler
    assert problem(overflowed, overflowed) == ""


def test_a_chaotic_job_is_not_held_to_a_number_that_agreed_by_chance():
    # As in an untrained ResNet-50: in step 2 single gradients are 30% apart, and the total happens not to be.
    repeat = trial((2.0, 1.001), [(4.0, 0.103, 0.0), (4.0, 0.13, 0.0)])
    assert problem(trial((2.0, 1.04), [(4.001, 0.101, 0.0), (4.4, 0.07, 0.0)]), repeat=repeat) == ""
    assert "step 1" in problem(trial((2.0, 1.0), [(4.4, 0.11, 0.0)] * 2), repeat=repeat)


@pytest.mark.parametrize(
    ("facts", "steps"),
    [
        ({}, 96),
        ({"epoch": 30}, 96),
        ({"epoch": 1600, "batches_per_step": 4}, 200),
        ({"epoch": 10**6}, 2000),
        ({"length": 40}, 40),
    ],
)
def test_a_trial_runs_longer_only_where_the_job_shows_more_steps(facts, steps):
    assert schedule.most_steps(Result({}, turns=[0.01], facts=Facts(**facts))) == steps
