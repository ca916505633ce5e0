"""Passes on the process. They load before the program has imported torch, so none imports it at the top."""
