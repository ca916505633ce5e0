"""What the commands run: the trial harness, and `tune` and `bench` on top of it."""
