"""What holds for the package as a whole: optional dependencies, long runs, and the README."""

import pytest

from tests.helpers import python

WITHOUT_EXTRAS = """
    import sys
    absent = "lightning pytorch_lightning lightning_utilities accelerate triton transformers torchvision"
    sys.modules.update(dict.fromkeys([*absent.split(), "numpy"]))
    import torch, hyperacc
    from hyperacc.cli import main

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8))
    model = hyperacc.optimize(model, rmsnorm=True, strict=True)
    optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()))
    for batch in hyperacc.optimize(torch.utils.data.DataLoader(torch.randn(6, 8), 2)):
        model(batch).sum().backward()
        optimizer.step()
    print("calls", hyperacc.report().features["rmsnorm"].calls, hyperacc.report().features["optimizer"].calls)
    assert main(["doctor"]) == 0
    assert main(["bench", "voxel_kitti_second", "rope", "--turns", "2"]) == 0
    for use in (lambda: hyperacc.HyperAccCallback, lambda: hyperacc.HyperAccPlugin().install()):
        try:
            use()
        except ImportError as error:
            print(error)
"""


def test_without_any_optional_package_the_rest_works():
    done = python(WITHOUT_EXTRAS)
    assert (
        "calls 3 3" in done.stdout
        and "| voxel_kitti_second |" in done.stdout
        and "rope skipped" in done.stderr
    )
    assert "pip install lightning" in done.stdout and "pip install accelerate" in done.stdout


FOOTPRINT = """
    import gc, psutil, torch, hyperacc
    from tests.helpers import Mixed, images

    def footprint():
        gc.collect()
        print(psutil.Process().memory_info().rss, len(gc.get_objects()) + gc.get_freeze_count())
"""
MANY_STEPS = """
    from torch import nn
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.GELU("tanh"), nn.Dropout())
    options = {"rmsnorm": True, "fast_gelu": True, "dropout": True, "gc_monitor": True}
    model = hyperacc.optimize(model, **options)
    optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()), **options)
    for step in range(14_001):
        optimizer.zero_grad()
        model(torch.randn(1 + step % 97, 8)).sum().backward()
        optimizer.step()
        if step in (4000, 14_000):  # the heap still grows by 2 to 4 MB before the first
            footprint()
    assert hyperacc.report().features["rmsnorm"].calls == 14_001
"""
MANY_FITS = """
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Mixed()
            self.register_buffer("ballast", torch.ones(2**19))  # 2 MB, which a model that leaks would show

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    from tests.lightning_job import QUIET
    for fit in range(56):
        callback = hyperacc.HyperAccCallback(rmsnorm=True, log_level="error")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **QUIET)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*images()), 2))
        assert hyperacc.report().features["rmsnorm"].calls == 2
        if fit in (5, 55):
            footprint()
"""


def growth(script):
    before, after = (list(map(int, line.split())) for line in python(FOOTPRINT + script).stdout.splitlines())
    return (after[0] - before[0]) / 2**20, after[1] - before[1]


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_steps():
    megabytes, objects = growth(MANY_STEPS)
    assert megabytes < 4 and objects < 500


@pytest.mark.slow
def test_memory_stays_flat_over_fifty_fits():
    megabytes, objects = growth(MANY_FITS)
    assert megabytes < 20 and objects < 1000
