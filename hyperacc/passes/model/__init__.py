"""The passes that act on a model."""
