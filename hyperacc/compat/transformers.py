"""transformers' private names."""

#: The method through which `Trainer` writes a checkpoint and deletes older ones.
SAVE_CHECKPOINT = "_save_checkpoint"
