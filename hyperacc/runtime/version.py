"""The release, for layers that may not import the package itself."""

__version__ = "0.2.0"
