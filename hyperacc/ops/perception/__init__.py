"""Operators of detection and rendering, one folder for each feature."""
