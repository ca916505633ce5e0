"""Lightning's two packages, imported in any order. Each case needs a fresh process."""

import pytest

from tests.helpers import python

SCRIPT = """
    import importlib, pickle, sys, warnings
    used, unused = {used!r}, {unused!r}
    if {lightning_first}:
        importlib.import_module(used)
    from hyperacc import HyperAccCallback, HyperAccStrategy

    assert (used in sys.modules) == {lightning_first}
    callback = HyperAccCallback()
    package = importlib.import_module(used)
    strategy = HyperAccStrategy(find_unused_parameters=True)

    def takes_ours(package):
        ours = pickle.loads(pickle.dumps(strategy))
        trainer = package.Trainer(accelerator="cpu", logger=False, callbacks=callback, strategy=ours)
        assert callback in trainer.callbacks and isinstance(callback, package.Callback)
        assert type(trainer.strategy).__bases__ == (HyperAccStrategy, package.strategies.DDPStrategy)

    takes_ours(package)
    assert unused not in sys.modules
    messages = package.utilities.rank_zero
    assert messages.rank_zero_module.log.name == messages.__name__
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        messages.rank_zero_deprecation("old")
    assert [warning.category for warning in seen] == [messages.LightningDeprecationWarning]
    takes_ours(importlib.import_module(unused))
"""


@pytest.mark.parametrize(
    ("used", "unused", "lightning_first"),
    [("lightning.pytorch", "pytorch_lightning", True), ("pytorch_lightning", "lightning.pytorch", False)],
)
def test_only_the_program_imports_a_package_and_each_takes_our_classes(used, unused, lightning_first):
    python(SCRIPT.format(used=used, unused=unused, lightning_first=lightning_first))
