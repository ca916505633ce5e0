"""Faster CPU kernels for torch's own layers, one folder for each feature."""
