import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch

import hyperacc
from hyperacc import HyperAccCallback, HyperAccStrategy
from tests.helpers import Mixed, feature, images, ran
from tests.lightning_job import LegacyModule, Module, fit, trainer


@pytest.fixture(autouse=True)
def no_group_is_left():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_it_is_the_ddp_strategy_of_whichever_package_takes_it(package):
    for given in (HyperAccStrategy(compile=False, find_unused_parameters=True), "hyperacc"):
        strategy = trainer(package=package, strategy=given).strategy
        assert type(strategy).__bases__ == (HyperAccStrategy, package.strategies.DDPStrategy)
        assert type(pickle.loads(pickle.dumps(strategy))) is type(strategy)


def test_it_trains_under_pytorch_lightning_with_bucket_views():
    class Checking(LegacyModule):
        def on_train_start(self):
            assert self.trainer.model.gradient_as_bucket_view
            assert self.trainer.model.find_unused_parameters

    strategy = HyperAccStrategy(rmsnorm=True, find_unused_parameters=True)
    fit(Checking(), package=pytorch_lightning, strategy=strategy)
    assert ran("rmsnorm")


def test_a_mistyped_option_is_refused():
    with pytest.raises(hyperacc.ConfigError, match="Did you mean 'compile'"):
        HyperAccStrategy(compil=False)


def test_an_unknown_engine_gets_only_what_is_safe():
    class MegatronLike(pl.strategies.SingleDeviceStrategy):
        pass

    fit(Module(), HyperAccCallback(rmsnorm=True), strategy=MegatronLike())
    for name in ("rmsnorm", "optimizer"):
        assert feature(name)["reason"] == "not known to be safe under MegatronLike"
    assert feature("gc")["status"] == "applied"


def test_fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    model = hyperacc.optimize(fabric.to_device(Mixed()), rmsnorm=True)
    model, optimizer = fabric.setup(model, hyperacc.optimize(torch.optim.AdamW(model.parameters())))
    fabric.backward(model(images()[0]).sum())
    optimizer.step()
    assert ran("rmsnorm")
    assert feature("optimizer")["calls"] == 1
