"""Operators of transformers, one folder for each feature."""
