"""Step times, flight recorder, memory snapshots and profiler. `control.Diagnostics` starts them."""
