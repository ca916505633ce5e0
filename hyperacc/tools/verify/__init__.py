"""`hyperacc verify`: is the accelerated job the same, and how much faster? Only its trials import torch."""
