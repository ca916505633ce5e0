"""`hyperacc tune`: the search for a plan, and its outputs. Only its trials import torch."""
