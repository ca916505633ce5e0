"""The options as typed keywords, for editors, type checkers and `LightningCLI`. None leaves one unset."""

import os
from typing import Literal, TypedDict

Switch = bool | Literal["on", "off", "auto"]
Path = str | os.PathLike

# `make generate` writes the rest of this file from table.py.


class Comm(TypedDict, total=False):
    preset: Literal["training", "inference", "inference_split", "rl"] | None
    init_timeout_seconds: int | None
    train_timeout_seconds: int | None
    trace_buf_size: int | None
    save_traces_folder: Path | None
    save_traces_file_prefix: str | None
    mode: str | None


class Profiling(TypedDict, total=False):
    enable_profiling: bool | None
    save_traces_folder: Path | None
    profile_freq: int | None
    profiler_warmup: int | None
    profiler_active: int | None
    profile_step_start: int | None
    profile_step_end: int | None
    profile_ranks: int | list[int] | None
    profile_record_shapes: bool | None
    profile_with_memory: bool | None
    profile_with_stack: bool | None
    enable_online_parse: bool | None
    enable_memory_snapshot: bool | None
    save_memory_snapshot_folder: Path | None
    memory_max_entries: int | None
    memory_snapshots_kept: int | None


class Job(TypedDict, total=False):
    dump_folder: Path | None


class Keywords(TypedDict, total=False):
    all_hooks: Switch | None
    all: Switch | None
    perception: Switch | None
    gc: Switch | None
    numabind: Switch | None
    thp: Switch | None
    malloc: Switch | None
    collectives: Switch | None
    device_prefetch: Switch | None
    async_checkpoint: Switch | None
    lightning: Switch | None
    accelerate: Switch | None
    rmsnorm: Switch | None
    rope: Switch | None
    gated_mlp: Switch | None
    experts: Switch | None
    fast_gelu: Switch | None
    dropout: Switch | None
    cross_entropy: Switch | None
    linear_cross_entropy: Switch | None
    focal_loss: Switch | None
    voxel: Switch | None
    deform_attn: Switch | None
    deform_agg: Switch | None
    deform_conv: Switch | None
    sparse_conv: Switch | None
    bev_pool: Switch | None
    rotated_boxes: Switch | None
    rasterizer: Switch | None
    syncbn: Switch | None
    batchnorm: Switch | None
    layernorm: Switch | None
    groupnorm: Switch | None
    gelu: Switch | None
    matmul: Switch | None
    conv: Switch | None
    attention: Switch | None
    bernoulli: Switch | None
    channels_last: Switch | None
    norm_act: Switch | None
    keep_activations: Switch | None
    compile: Switch | None
    padding: Switch | None
    shared_prefix: Switch | None
    ignored_labels: Switch | None
    recompute: Switch | None
    generate: Switch | None
    optimizer: Switch | None
    dataloader: Switch | None
    gc_mode: Literal["reduce_frequency", "custom", "disable"] | None
    gc_gen0: int | None
    gc_gen1: int | None
    gc_gen2: int | None
    gc_monitor: bool | None
    dataloader_workers: int | None
    dataloader_prefetch: int | None
    dataloader_no_pin_memory: bool | None
    compile_backend: str | None
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None
    compile_fullgraph: bool | None
    compile_dynamic: bool | None
    compile_explain: bool | None
    compile_max_parallel: int | None
    compile_drilldown_threshold: int | None
    memory_budget_mb: float | None
    hooks_lazy: bool | None
    hooks_silent: bool | None
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "FATAL"] | None
    shift_compare: bool | None
    strict: bool | None
    report: Path | None
    cache_dir: Path | None
    step_times: bool | None
    log_metrics: bool | None
    comm: Comm | None
    profiling: Profiling | None
    job: Job | None
