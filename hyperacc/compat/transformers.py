"""transformers' private names."""

from hyperacc.compat import Private

#: Writes a checkpoint and deletes older ones.
SAVE_CHECKPOINT = Private("transformers.trainer", "Trainer._save_checkpoint")
