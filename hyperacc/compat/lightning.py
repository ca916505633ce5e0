"""Lightning's private names, which `pytorch_lightning` has too."""

from hyperacc.compat import Private

#: The plugin with which a strategy converts BatchNorm layers. Without it, `syncbn` does not see those layers.
LAYER_SYNC = Private("lightning.pytorch.strategies", "ParallelStrategy._layer_sync")
#: Found by its name in a collective's stack.
SIGTERM_HANDLER = Private(
    "lightning.pytorch.trainer.connectors.signal_connector", "_SignalConnector._sigterm_notifier_fn"
)
