"""A random model, batch, script and set of features give all that stock gives.

A failure names its seed. `python -m tests.generative.soak` draws new jobs for as long as you like.
"""

import collections

import pytest
import torch
from accelerate import Accelerator

import hyperacc
from hyperacc import compat, outcomes
from hyperacc.ops.layers.bernoulli import masks
from tests.generative.jobs import Job, Run, draw_job
from tests.generative.models import BATCHES, GROUPS, MODELS
from tests.helpers import close, needs, needs_known_loop, slow

#: Relative to a tensor's largest value.
TOLERANCE, TOLERANCE_UNDER_AUTOCAST = 1e-3, 0.25


def difference(job):
    """The first thing that the job observes differently with hyperacc, or None."""
    hyperacc.undo(), outcomes.begin()
    expected = Run(job, lambda target: target).train()
    settings = {"log_level": "ERROR", "malloc": False, "thp": False, "step_times": False} | job.options
    actual = Run(job, lambda target: hyperacc.optimize(target, **settings)).train()
    recomputed = hyperacc.report().features["recompute"]
    # torch's checkpoint repeats side effects and writes, as it does when it is set by hand.
    repeats_python = "own checkpoint" in recomputed.reason
    if repeats_python and {"router", "annealed", "auxiliary loss"} & set(job.model[1]):
        return None
    tolerance = TOLERANCE_UNDER_AUTOCAST if job.autocast else TOLERANCE
    # A gradient that is zero in exact arithmetic holds only the rounding errors of the others.
    grads = [want for label, _, want in expected if "gradient of" in label and want is not None]
    least = 0.02 * max((largest(grad) for grad in grads), default=0.0)
    for (label, facts, got), (expected_label, expected_facts, want) in zip(actual, expected, strict=False):
        # A checkpoint saves other tensors, so it may not mind a write that stock's backward rejects.
        if recomputed.calls and "variables needed for gradient" in str(expected_facts):
            return None
        # A kept block runs no kernel again, so it does not mind a choice that only forward has made.
        if hyperacc.report().features["keep_activations"].calls and "CheckpointError" in str(expected_facts):
            return None
        if repeats_python and label == expected_label and label.endswith("versions"):
            continue
        if (label, facts) != (expected_label, expected_facts):
            return f"{label} is {facts}, but stock has {expected_label} as {expected_facts}"
        if want is None or got.equal(want):
            continue
        gap = largest((got.double() - want.double()).masked_fill(got.isnan() & want.isnan(), 0))
        # A loss may be a mean of terms that cancel, each with its own rounding.
        may_cancel = label.endswith("the loss") and (job.autocast or job.loss == "whitened advantages")
        scale = max(largest(want.nan_to_num()), least, 0.05 * may_cancel)
        if not want.is_floating_point() or not gap <= tolerance * scale:
            return f"{label} differs by {gap:.3g}, where values reach {largest(want):.3g}"
    return None if len(actual) == len(expected) else "one run observed more than the other"


def largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def check(seeds, captures=False, **kinds):
    """Returns how often each feature acted."""
    calls = collections.Counter()
    for seed in seeds:
        job = draw_job(seed, captures, **kinds)
        found = difference(job)
        assert found is None, f"seed {seed}: {found}\n{job}"
        calls.update({name: outcome.calls for name, outcome in hyperacc.report().features.items()})
        for name in ("padding", "shared_prefix"):
            calls[f"jobs with {name}"] += hyperacc.report().features[name].details.get("rows_skipped", 0) > 0
    return calls


@pytest.mark.parametrize("first", [0, slow(50)])
def test_random_jobs_observe_what_stock_does(first):
    calls = check(range(first, first + 50))
    served = "matmul conv batchnorm attention bernoulli rmsnorm rope gated_mlp fast_gelu cross_entropy"
    for name in f"{served} channels_last padding ignored_labels optimizer".split():
        assert calls[name] or compat.missing(name) or (name == "bernoulli" and masks.obstacle()), name


def logits_of_a_teacher(job, plugin):
    """The job's model is frozen, and Accelerate is given only another one."""
    torch.manual_seed(0)
    teacher, accelerator = MODELS[job.model[0]](*job.model[1:]).requires_grad_(False), Accelerator(cpu=True)
    (plugin.attach(accelerator) if plugin else accelerator).prepare(torch.nn.Linear(2, 2))
    return [teacher(**(BATCHES | GROUPS)[job.batches](step)).logits.clone() for step in range(3)]


def test_random_frozen_models_beside_accelerate_give_what_stock_does():
    calls = collections.Counter()
    for job in map(draw_job, range(300, 312)):
        hyperacc.undo(), outcomes.begin()
        expected = logits_of_a_teacher(job, None)
        plugin = hyperacc.HyperAccPlugin(log_level="ERROR", malloc=False, thp=False, **job.options)
        for actual, stocks in zip(logits_of_a_teacher(job, plugin), expected, strict=True):
            close(actual, stocks, TOLERANCE)
        calls.update({name: outcome.calls for name, outcome in hyperacc.report().features.items()})
    assert calls["rmsnorm"] + calls["rope"] + calls["channels_last"] > 0


def test_random_vision_jobs_observe_what_stock_does():
    calls = check(range(40), sees=True)
    assert all(calls[name] for name in ("conv", "layernorm", "groupnorm", "gelu", "norm_act")), calls


@needs("torch", "2.10")
@pytest.mark.parametrize("first", [0, slow(8)])
def test_random_jobs_with_captured_blocks_observe_what_stock_does(first, fresh_compiler):
    calls = check(range(first, first + 8), captures=True)
    assert calls["compile"] and calls["recompute"]


@needs("torch", "2.10")
@needs("transformers", "5.0")
@pytest.mark.parametrize(
    ("name", "first", "count", "captures"),
    [
        *(("padding", 0, 10, False), slow("padding", 10, 10, False), slow("padding", 20, 4, True)),
        *(("shared_prefix", 0, 9, False), slow("shared_prefix", 9, 9, False)),
        slow("shared_prefix", 18, 3, True),
    ],
)
def test_random_jobs_with_packed_blocks_observe_what_stock_does(name, first, count, captures, fresh_compiler):
    calls = check(
        range(first, first + count), captures, packs=name == "padding", merges=name == "shared_prefix"
    )
    assert calls[f"jobs with {name}"] >= count // 3


@needs("torch", "2.10")
@needs("transformers", "5.0")
@pytest.mark.parametrize(("first", "count", "kinds"), [(100, 8, {}), slow(108, 4, {"packs": True})])
def test_random_jobs_with_checkpoints_observe_what_stock_does(first, count, kinds, fresh_compiler):
    assert check(range(first, first + count), keeps=True, **kinds)["keep_activations"]


@needs_known_loop
def test_random_jobs_that_sample_observe_what_stock_does(fresh_compiler):
    assert check(range(200, 203), merges=True, samples=True)["generate"]


@needs("torch", "2.10")
@pytest.mark.parametrize(
    ("model", "habits", "options"),
    [
        # A checkpoint's recomputation finds transformers' hooks idle, after a number has become variable.
        (
            ("transformers", "mixtral", False),
            [("before forward", "checkpoint", [1], 50), ("before forward", "variance_epsilon", [1], 27)],
            {"compile": True, "compile_backend": "eager"},
        ),
        # A block gets torch's own checkpoint, and only the forward pass chooses the attention kernel.
        (
            ("transformers", "mixtral", True),
            [("before forward", "math attention", [1], 7)],
            {"recompute": True},
        ),
        # A block writes to a parameter through `.data`.
        (("decoder", ["silu", "annealed"], False), [], {"compile": True, "compile_backend": "aot_eager"}),
    ],
)
def test_rare_jobs_with_captured_blocks(model, habits, options, fresh_compiler):
    assert difference(Job(model, "left", "shifted", "sgd", 1, False, habits, options)) is None


def test_a_checkpoint_of_attention_whose_kernel_only_the_forward_pass_chooses():
    model, habits = ("decoder", ["checkpointed"], False), [("before forward", "math attention", [2], 0)]
    assert difference(Job(model, "dense", "shifted", "sgd", 1, False, habits, {})) is None
