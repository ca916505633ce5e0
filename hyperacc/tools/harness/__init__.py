"""Runs a training command in steps, and compares the times of several."""
