"""Runs training commands as trials: processes that advance a few steps at a time, and so can take turns."""
