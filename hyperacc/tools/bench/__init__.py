"""What `hyperacc bench` runs. docs/benchmarks.md has the method and the figures."""
