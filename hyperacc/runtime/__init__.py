"""What every layer of the package builds on."""
