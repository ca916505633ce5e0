"""The one table of options. Keywords, variables, files, validation and the reference page follow it."""

from __future__ import annotations

from dataclasses import dataclass

from hyperacc.options.kinds import BOOLEAN, PATH, SWITCH, TEXT, Kind, Setting, choice, integer
from hyperacc.options.sections import SECTION_SETTINGS


@dataclass(frozen=True)
class Feature:
    """Something that is on, off or auto."""

    name: str
    doc: str
    hook: bool = True
    in_default_set: bool = True
    kind: Kind = SWITCH
    #: It can supply what a job cannot run without.
    enables: bool = False

    @property
    def variable(self) -> str:
        return f"HA_USE_{self.name.upper()}"


MASTERS = (
    Feature("all_hooks", "The default set's features that are marked *hook*."),
    Feature("all", "The whole default set."),
)

FEATURES = (
    Feature("gc", "Fewer collector pauses.", hook=False),
    Feature("numabind", "Binds each rank to its share of its device's NUMA node.", hook=False),
    Feature("thp", "Huge pages for this process.", hook=False),
    Feature("malloc", "Keeps freed host memory mapped, within a bound.", hook=False),
    Feature("collectives", "The collective library's recommended settings, by `comm.preset`.", hook=False),
    Feature("lightning", "Adds the callback to every Trainer."),
    Feature("accelerate", "Adds the plugin to every Accelerator."),
    Feature("rmsnorm", "Fused RMSNorm."),
    Feature("rope", "Fused rotary position embeddings."),
    Feature("gated_mlp", "Fused activation and product of SwiGLU and GeGLU."),
    Feature("fast_gelu", "Fused GELU of the tanh form."),
    Feature("dropout", "Fused dropout. Draws other masks than torch does.", in_default_set=False),
    Feature("cross_entropy", "Fused cross-entropy. The logits stay available."),
    Feature(
        "linear_cross_entropy",
        "Output layer and loss without materialising the logits.",
        in_default_set=False,
    ),
    Feature("focal_loss", "Fused softmax and sigmoid focal losses.", enables=True),
    Feature("voxel", "Voxelization and dynamic scatter.", enables=True),
    Feature("deform_attn", "Multi-scale deformable attention.", enables=True),
    Feature("deform_agg", "Sparse4D's deformable aggregation.", enables=True),
    Feature("rasterizer", "Soft polygons and 3D Gaussian splatting.", enables=True),
    Feature(
        "syncbn", "Replaces SyncBatchNorm layers, on CPU too. Never converts plain BatchNorm.", enables=True
    ),
    Feature("batchnorm", "BatchNorm on CPU by a faster route, where there is one."),
    Feature("matmul", "Matrix products on CPU by a faster route, where there is one."),
    Feature("conv", "float32 2-D convolution on CPU by a faster route, where there is one."),
    Feature("attention", "`scaled_dot_product_attention` on CPU by a faster route, where there is one."),
    Feature("bernoulli", "Draws torch's own dropout masks on CPU, bit for bit, faster."),
    Feature("channels_last", "Runs chains of 2-D convolutions in channels_last, inside the model only."),
    Feature("compile", "`torch.compile` in place. Auto: on GPUs, not on CPU."),
    Feature("optimizer", "torch's fused step for Adam, AdamW and SGD."),
    Feature("dataloader", "Workers, prefetch and pinned memory."),
)

SETTINGS = (
    Setting(
        "gc_mode",
        choice("reduce_frequency", "custom", "disable"),
        "reduce_frequency",
        "`reduce_frequency` sets the thresholds and freezes start-up objects, `custom` only sets the "
        "thresholds, and `disable` stops automatic collection.",
    ),
    Setting("gc_gen0", integer(0, 2**31 - 1), 5000, "The collector's first threshold."),
    Setting("gc_gen1", integer(0, 2**31 - 1), 20, "The collector's second threshold."),
    Setting("gc_gen2", integer(0, 2**31 - 1), 20, "The collector's third threshold."),
    Setting("gc_monitor", BOOLEAN, False, "Report collections and their pause time."),
    Setting(
        "dataloader_workers",
        integer(),
        16,
        "The default is a ceiling, lowered to the rank's spare CPUs, memory and shared memory. A value "
        "you set is used unless it would change the samples. Negative: leave alone.",
    ),
    Setting(
        "dataloader_prefetch",
        integer(nonzero=True),
        2,
        "Batches that each worker loads ahead. The default never lowers the loader's own. "
        "Negative: leave alone.",
    ),
    Setting("dataloader_no_pin_memory", BOOLEAN, False, "Turn pinning off."),
    Setting("compile_backend", TEXT, "inductor", "Any backend registered with `torch.compile`."),
    Setting(
        "compile_mode",
        choice("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "default",
        "Inductor's mode.",
    ),
    Setting("compile_fullgraph", BOOLEAN, False, "Demand one graph per compiled region."),
    Setting("compile_dynamic", BOOLEAN, None, "Dynamic shapes. Unset: torch decides."),
    Setting("compile_explain", BOOLEAN, False, "Report graph breaks and recompiles with cause and line."),
    Setting("compile_max_parallel", integer(1), None, "Background compile workers. Unset: torch decides."),
    Setting(
        "compile_drilldown_threshold",
        integer(0),
        1_000_000_000,
        "Above this many parameters, compile block by block.",
    ),
    Setting(
        "hooks_lazy", BOOLEAN, True, "Patch a library when it is imported. False imports and patches at once."
    ),
    Setting("hooks_silent", BOOLEAN, True, "False logs one line per hook."),
    Setting(
        "log_level",
        choice("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "FATAL"),
        "INFO",
        "Level of the `hyperacc` logger.",
    ),
    Setting(
        "shift_compare",
        BOOLEAN,
        False,
        "Run the original beside each replacement on every call and report the largest difference.",
    ),
    Setting(
        "strict",
        BOOLEAN,
        False,
        "Raise where hyperacc would fall back, or where a feature that is on did nothing.",
    ),
    Setting(
        "report",
        PATH,
        None,
        "Write the report as JSON to this path when training ends. Ranks above 0 add their number.",
    ),
    Setting(
        "cache_dir",
        PATH,
        None,
        "Where self-tests and timings are kept. Unset: `hyperacc` under `XDG_CACHE_HOME` or `~/.cache`.",
    ),
    Setting(
        "step_times",
        BOOLEAN,
        True,
        "Report where the step's time goes. Set to true, it does so even when every feature is off.",
    ),
    *SECTION_SETTINGS,
)

OPTIONS: dict[str, Feature | Setting] = {
    **{feature.name: feature for feature in (*MASTERS, *FEATURES)},
    **{setting.name: setting for setting in SETTINGS},
}
