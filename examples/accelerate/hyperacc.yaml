# Accelerate's own keys, as `accelerate config` writes them.
distributed_type: "NO"
num_processes: 1
mixed_precision: "no"

# With this section present, the default set is on auto. docs/options.md lists every option.
hyperacc:
  gc_monitor: true
  report: outputs/report.json
