"""Tensors whose values are computed only if they are read: hidden states with missing rows, and logits."""
