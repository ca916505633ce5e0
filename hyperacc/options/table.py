"""The one table of options. Keywords, variables, files, validation and the reference page follow it."""

from dataclasses import dataclass

from hyperacc.options.kinds import AMOUNT, BOOLEAN, PATH, SWITCH, TEXT, Kind, Setting, choice, integer
from hyperacc.options.sections import SECTION_SETTINGS

MMCV = "mmcv._ext"
#: mmcv, and mmdet3d before 1.0, import all their extensions whichever operators a model uses. So a feature
#: that supplies mmcv's stands in for all of these.
OPENMMLAB = (MMCV, "mmdet3d.ops.*_ext", "mmdet3d.ops.*.iou3d_cuda", "mmdet3d.ops.*.voxel_layer")


@dataclass(frozen=True)
class Feature:
    """Something that is on, off or auto."""

    name: str
    #: The package within hyperacc that has its code, in a module or folder with the feature's name.
    package: str
    doc: str
    hook: bool = True
    in_default_set: bool = True
    kind: Kind = SWITCH
    #: Compiled extensions that it patches, and supplies where they are missing. A leading dot stands for any
    #: package. They are named here because they must be watched for before torch is imported.
    supplies: tuple[str, ...] = ()
    #: Python modules that it only patches.
    patches: tuple[str, ...] = ()
    #: Without any extension, it still makes a job run that would otherwise fail.
    rescues: bool = False
    #: It may change which random numbers are drawn.
    changes_draws: bool = False
    #: It changes no model itself, and is another name for this feature.
    stands_for: str | None = None
    #: A feature whose kernel may do this one's work too, which the report then credits to both.
    absorbed_by: str | None = None

    @property
    def enables(self) -> bool:
        """True if it can supply what a job cannot run without."""
        return self.rescues or bool(self.supplies)

    @property
    def module(self) -> str:
        return f"hyperacc.{self.package}.{self.name}"

    @property
    def variable(self) -> str:
        return f"HA_USE_{self.name.upper()}"


MASTERS = (
    Feature("all_hooks", "", "The default set's features that are marked *hook*."),
    Feature("all", "", "The whole default set."),
)

#: In the order of the report, and within each phase in the order in which they apply.
FEATURES = (
    Feature("gc", "passes.host", "Fewer collector pauses.", hook=False),
    Feature("numabind", "passes.host", "Binds each rank to its share of its device's NUMA node.", hook=False),
    Feature("thp", "passes.host", "Huge pages for this process.", hook=False),
    Feature("malloc", "passes.host", "Keeps freed host memory mapped, within a bound.", hook=False),
    Feature(
        "collectives",
        "passes.host",
        "The collective library's recommended settings, by `comm.preset`.",
        hook=False,
    ),
    Feature(
        "device_prefetch", "passes.host", "Copies the next batch to the accelerator while this one runs."
    ),
    Feature(
        "async_checkpoint",
        "passes.host",
        "Writes the frameworks' checkpoints in the background.",
        in_default_set=False,
    ),
    Feature("lightning", "callbacks", "Adds the callback to every Trainer."),
    Feature("accelerate", "callbacks", "Adds the plugin to every Accelerator."),
    Feature("rmsnorm", "ops.transformer", "Fused RMSNorm."),
    Feature("rope", "ops.transformer", "Fused rotary position embeddings."),
    Feature("gated_mlp", "ops.transformer", "Fused activation and product of SwiGLU and GeGLU."),
    Feature("experts", "ops.transformer", "Fused routing, activation and weighted sum of stacked experts."),
    Feature("fast_gelu", "ops.transformer", "Fused GELU of the tanh form.", absorbed_by="gated_mlp"),
    Feature(
        "dropout",
        "ops.transformer",
        "Fused dropout. Draws other masks than torch does.",
        in_default_set=False,
        changes_draws=True,
    ),
    Feature("cross_entropy", "ops.transformer", "Fused cross-entropy. The logits stay available."),
    Feature(
        "linear_cross_entropy",
        "ops.transformer",
        "Turns on `ignored_labels`.",
        in_default_set=False,
        stands_for="ignored_labels",
    ),
    Feature(
        "focal_loss",
        "ops.perception",
        "Fused softmax and sigmoid focal losses.",
        supplies=(MMCV,),
        patches=("mmcv.ops.focal_loss", "mmdet.models.losses.focal_loss"),
    ),
    Feature("voxel", "ops.perception", "Voxelization and dynamic scatter.", supplies=(MMCV, ".voxel_layer")),
    Feature(
        "deform_attn",
        "ops.perception",
        "Multi-scale deformable attention.",
        supplies=(MMCV, "MultiScaleDeformableAttention"),
    ),
    Feature(
        "deform_agg",
        "ops.perception",
        "Sparse4D's deformable aggregation.",
        supplies=(".deformable_aggregation_ext",),
    ),
    Feature("deform_conv", "ops.perception", "Modulated deformable convolution.", supplies=(MMCV,)),
    Feature(
        "sparse_conv",
        "ops.perception",
        "Sparse 3-D convolution.",
        supplies=(MMCV, "mmdet3d.ops.spconv.sparse_conv_ext"),
    ),
    Feature("bev_pool", "ops.perception", "BEVFusion's pooling.", supplies=(".bev_pool_ext",)),
    Feature(
        "rotated_boxes",
        "ops.perception",
        "IoU and NMS of rotated boxes.",
        supplies=(MMCV, "mmdet3d.ops.iou3d.iou3d_cuda"),
    ),
    Feature(
        "rasterizer",
        "ops.perception",
        "Soft polygons and 3D Gaussian splatting.",
        supplies=("native_rasterizer", "diff_gaussian_rasterization"),
    ),
    Feature(
        "syncbn",
        "ops.layers",
        "Replaces SyncBatchNorm layers, on CPU too. Never converts plain BatchNorm.",
        rescues=True,
    ),
    Feature("batchnorm", "ops.layers", "BatchNorm on CPU by a faster route, where there is one."),
    Feature("layernorm", "ops.layers", "float32 LayerNorm on CPU by a faster route, where there is one."),
    Feature("groupnorm", "ops.layers", "float32 GroupNorm on CPU by a faster route, where there is one."),
    Feature(
        "gelu", "ops.layers", "float32 GELU of the erf form on CPU by a faster route, where there is one."
    ),
    Feature("matmul", "ops.layers", "Matrix products on CPU by a faster route, where there is one."),
    Feature(
        "conv", "ops.layers", "float32 1-D and 2-D convolution on CPU by a faster route, where there is one."
    ),
    Feature(
        "attention",
        "ops.layers",
        "`scaled_dot_product_attention` on CPU by a faster route, where there is one.",
    ),
    Feature("bernoulli", "ops.layers", "Draws torch's own dropout masks on CPU, bit for bit, faster."),
    Feature(
        "channels_last",
        "passes.model",
        "Runs chains of 2-D convolutions in channels_last, inside the model only.",
    ),
    Feature(
        "norm_act",
        "passes.model",
        "Within `channels_last` on CPU, fuses a norm with the residual sum and the activation after it.",
    ),
    Feature(
        "keep_activations",
        "passes.model",
        "Spares the job's own activation checkpoints their recomputation, while memory allows.",
    ),
    Feature(
        "compile", "passes.model", "`torch.compile` in place. Auto: on GPUs, not on CPU.", changes_draws=True
    ),
    Feature(
        "padding",
        "passes.model",
        "Computes masked positions only if they are read. Backward leaves out rows whose gradient is zero.",
    ),
    Feature("shared_prefix", "passes.model", "Computes once what several rows of a causal batch begin with."),
    Feature(
        "ignored_labels",
        "passes.model",
        "Computes the output layer only where the loss has a label. Logits are computed when they are read.",
    ),
    Feature(
        "recompute",
        "passes.model",
        "Recomputes as few blocks in backward as make the step fit. On, without a budget: every block.",
    ),
    Feature(
        "generate",
        "passes.model",
        "A faster sampling loop for transformers' `generate`, with stock's results.",
    ),
    Feature("optimizer", "passes", "torch's fused step for Adam, AdamW and SGD."),
    Feature("dataloader", "passes", "Workers, prefetch and pinned memory.", changes_draws=True),
)

#: Where features meet, as around one method or one operator, they keep this order.
RANKS = {feature.name: rank for rank, feature in enumerate(FEATURES)}

ALIASES = {feature.name: feature.stands_for for feature in FEATURES if feature.stands_for}

PERCEPTION = Feature("perception", "ops.perception", "Stands for every perception operator.")

SETTINGS = (
    Setting(
        "gc_mode",
        choice("reduce_frequency", "custom", "disable"),
        "reduce_frequency",
        "`reduce_frequency` and `custom` set the thresholds, and `disable` stops automatic collection.",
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
    Setting(
        "compile_fullgraph", BOOLEAN, False, "Demand one graph per compiled region, and not only per block."
    ),
    Setting("compile_dynamic", BOOLEAN, None, "Dynamic shapes. Unset: torch decides."),
    Setting("compile_explain", BOOLEAN, False, "Report graph breaks and recompiles with cause and line."),
    Setting("compile_max_parallel", integer(1), None, "Background compile workers. Unset: torch decides."),
    Setting(
        "compile_drilldown_threshold",
        integer(0),
        1_000_000_000,
        "A model that repeats a block compiles block by block. Where you set this, only one with more "
        "parameters does.",
    ),
    Setting(
        "memory_budget_mb",
        AMOUNT,
        None,
        "What a step's activations may take under `recompute`, and the most that `keep_activations` keeps. "
        "Unset: it follows from what is free on the device.",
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
    Setting(
        "log_metrics", BOOLEAN, False, "Send hyperacc's figures to the job's loggers, under `hyperacc/`."
    ),
    *SECTION_SETTINGS,
)

OPTIONS: dict[str, Feature | Setting] = {
    **{feature.name: feature for feature in (*MASTERS, PERCEPTION, *FEATURES)},
    **{setting.name: setting for setting in SETTINGS},
}
