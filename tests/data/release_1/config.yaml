distributed_type: 'NO'
hyperacc:
  version: 1
  compile: on
  compile_mode: reduce-overhead
  dataloader_workers: 8
profiling:
  profile_freq: 100
