"""`import hyperacc.auto` applies what the `HA_*` flags ask for. Without a flag it does nothing."""

from hyperacc.callbacks.shim import activate

activate()
