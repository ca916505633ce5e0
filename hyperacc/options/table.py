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
    Feature("all_hooks", "", "The features of the default set that have *yes* in the Hook column."),
    Feature("all", "", "The whole default set."),
)

#: In the order of the report, and within each phase in the order in which they apply.
FEATURES = (
    Feature("gc", "passes.host", "Makes Python's garbage collector pause the job less often.", hook=False),
    Feature(
        "numabind",
        "passes.host",
        "Binds each rank to its own CPU cores, on the NUMA node of its device.",
        hook=False,
    ),
    Feature("thp", "passes.host", "Asks for transparent huge pages for this process's heap.", hook=False),
    Feature(
        "malloc",
        "passes.host",
        "Keeps a bounded amount of freed CPU memory, so that the next step has fewer page faults.",
        hook=False,
    ),
    Feature(
        "collectives",
        "passes.host",
        "Applies the recommended settings of the collective library (Ascend's HCCL) for `comm.preset`.",
        hook=False,
    ),
    Feature(
        "device_prefetch", "passes.host", "Copies the next batch to the accelerator during the current step."
    ),
    Feature(
        "async_checkpoint",
        "passes.host",
        "Writes the checkpoints of Lightning and `transformers.Trainer` in the background.",
        in_default_set=False,
    ),
    Feature("lightning", "callbacks", "Adds `HyperAccCallback` to every Lightning Trainer."),
    Feature("accelerate", "callbacks", "Adds `HyperAccPlugin` to every Accelerator."),
    Feature("rmsnorm", "ops.transformer", "Fused RMSNorm."),
    Feature("rope", "ops.transformer", "Fused rotary position embeddings."),
    Feature("gated_mlp", "ops.transformer", "Fused activation and product of SwiGLU and GeGLU."),
    Feature(
        "experts",
        "ops.transformer",
        "Fused routing, activation and weighted sum in mixture-of-experts layers.",
    ),
    Feature(
        "fast_gelu", "ops.transformer", "Fused GELU with the tanh approximation.", absorbed_by="gated_mlp"
    ),
    Feature(
        "dropout",
        "ops.transformer",
        "Fused dropout. Its random masks differ from torch's.",
        in_default_set=False,
        changes_draws=True,
    ),
    Feature(
        "cross_entropy", "ops.transformer", "Fused cross-entropy loss. Your code can still read the logits."
    ),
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
    Feature(
        "bev_pool", "ops.perception", "BEVFusion's bird's-eye-view pooling.", supplies=(".bev_pool_ext",)
    ),
    Feature(
        "rotated_boxes",
        "ops.perception",
        "IoU and NMS of rotated boxes.",
        supplies=(MMCV, "mmdet3d.ops.iou3d.iou3d_cuda"),
    ),
    Feature(
        "rasterizer",
        "ops.perception",
        "Differentiable rendering of soft polygons and of 3D Gaussians (splatting).",
        supplies=("native_rasterizer", "diff_gaussian_rasterization"),
    ),
    Feature(
        "syncbn",
        "ops.layers",
        "A SyncBatchNorm that also runs on CPU. Plain BatchNorm layers are never converted.",
        rescues=True,
    ),
    Feature("batchnorm", "ops.layers", "A faster CPU kernel for BatchNorm."),
    Feature("layernorm", "ops.layers", "A faster CPU kernel for float32 LayerNorm."),
    Feature("groupnorm", "ops.layers", "A faster CPU kernel for float32 GroupNorm."),
    Feature("gelu", "ops.layers", "A faster CPU kernel for the exact (erf) GELU in float32."),
    Feature("matmul", "ops.layers", "Faster CPU kernels for matmul, and so for `nn.Linear`."),
    Feature("conv", "ops.layers", "Faster CPU kernels for float32 1-D and 2-D convolution."),
    Feature(
        "attention",
        "ops.layers",
        "A faster CPU kernel for `scaled_dot_product_attention`.",
    ),
    Feature("bernoulli", "ops.layers", "Draws dropout masks faster on CPU. They equal torch's, bit for bit."),
    Feature(
        "channels_last",
        "passes.model",
        "Runs chains of 2-D convolutions in channels_last. Your code still sees the original strides.",
    ),
    Feature(
        "norm_act",
        "passes.model",
        "Fuses a norm with the residual sum and activation that follow it. Needs `channels_last` and a CPU.",
    ),
    Feature(
        "keep_activations",
        "passes.model",
        "Skips the recomputation of your own gradient checkpointing, while memory allows.",
    ),
    Feature(
        "compile",
        "passes.model",
        "Applies `torch.compile` in place. Auto compiles on GPUs, and not on CPU.",
        changes_draws=True,
    ),
    Feature(
        "padding",
        "passes.model",
        "Skips padding tokens in forward unless your code reads them, and rows with a zero gradient in "
        "backward.",
    ),
    Feature(
        "shared_prefix",
        "passes.model",
        "Computes a prompt once if several examples of a causal model's batch begin with it.",
    ),
    Feature(
        "ignored_labels",
        "passes.model",
        "Runs the output layer only on positions that have a label. Other logits are computed if you read "
        "them.",
    ),
    Feature(
        "recompute",
        "passes.model",
        "Gradient checkpointing for as few blocks as avoid an OOM. When on, and without `memory_budget_mb`, "
        "for every block.",
    ),
    Feature(
        "generate",
        "passes.model",
        "A faster sampling loop for transformers' `generate`, with the same results.",
    ),
    Feature("optimizer", "passes", "Uses torch's fused step for Adam, AdamW and SGD."),
    Feature(
        "dataloader",
        "passes",
        "Tunes a DataLoader's workers, prefetching and pinned memory.",
        changes_draws=True,
    ),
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
        "`reduce_frequency` and `custom` both apply the three thresholds below. `disable` stops automatic "
        "garbage collection.",
    ),
    Setting("gc_gen0", integer(0, 2**31 - 1), 5000, "The first argument of `gc.set_threshold`."),
    Setting("gc_gen1", integer(0, 2**31 - 1), 20, "The second argument of `gc.set_threshold`."),
    Setting("gc_gen2", integer(0, 2**31 - 1), 20, "The third argument of `gc.set_threshold`."),
    Setting("gc_monitor", BOOLEAN, False, "Report the number of garbage collections and their pause time."),
    Setting(
        "dataloader_workers",
        integer(),
        16,
        "The loaders' `num_workers`. The default is an upper limit, lowered to fit the rank's spare CPUs, "
        "memory and shared memory. A number that you set is used unless it would change the samples. "
        "Negative: keep each loader's own.",
    ),
    Setting(
        "dataloader_prefetch",
        integer(nonzero=True),
        2,
        "The loaders' `prefetch_factor`. Unless you set this, a loader that has its own keeps it. Negative: "
        "keep each loader's own.",
    ),
    Setting("dataloader_no_pin_memory", BOOLEAN, False, "Set the loaders' `pin_memory` to False."),
    Setting("compile_backend", TEXT, "inductor", "Any backend registered with `torch.compile`."),
    Setting(
        "compile_mode",
        choice("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "default",
        "The `mode` of `torch.compile`.",
    ),
    Setting(
        "compile_fullgraph",
        BOOLEAN,
        False,
        "Allow no graph break in any compiled part of the model. By default, only repeated blocks must be "
        "free of graph breaks.",
    ),
    Setting(
        "compile_dynamic",
        BOOLEAN,
        None,
        "The `dynamic` of `torch.compile`: compile for dynamic shapes. Unset: torch decides.",
    ),
    Setting(
        "compile_explain",
        BOOLEAN,
        False,
        "List graph breaks and recompiles in the report, each with its cause and line.",
    ),
    Setting(
        "compile_max_parallel",
        integer(1),
        None,
        "The number of Inductor's compile workers. Unset: torch decides.",
    ),
    Setting(
        "compile_drilldown_threshold",
        integer(0),
        1_000_000_000,
        "If you set this, a model with at most this many parameters is compiled whole. Otherwise, a model "
        "with repeated blocks is compiled block by block.",
    ),
    Setting(
        "memory_budget_mb",
        AMOUNT,
        None,
        "The MiB that a step's activations may take under `recompute`, and the most that `keep_activations` "
        "keeps. Unset: derived from the device's free memory.",
    ),
    Setting(
        "hooks_lazy",
        BOOLEAN,
        True,
        "`import hyperacc.auto` patches each library when your script imports it. False: it imports and "
        "patches them at once.",
    ),
    Setting(
        "hooks_silent",
        BOOLEAN,
        True,
        "False: `import hyperacc.auto` logs a `Hooked` line for each feature that it installs.",
    ),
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
        "For debugging: run the original beside each replacement on every call, and report the largest "
        "difference.",
    ),
    Setting(
        "strict",
        BOOLEAN,
        False,
        "Raise `StrictError` instead of falling back to the original code, and if a feature that is on did "
        "nothing.",
    ),
    Setting(
        "report",
        PATH,
        None,
        "Write the report as JSON to this path when training ends. Ranks above 0 add their number to the "
        "file's name.",
    ),
    Setting(
        "cache_dir",
        PATH,
        None,
        "Where the results of kernel self-tests and timings are kept. Unset: `hyperacc` under "
        "`XDG_CACHE_HOME` or `~/.cache`.",
    ),
    Setting(
        "step_times",
        BOOLEAN,
        True,
        "Measure how a step's time divides into data, forward, backward and so on. If you set it to true "
        "yourself, it measures even when every feature is off.",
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
