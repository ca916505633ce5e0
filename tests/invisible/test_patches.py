import json
import re
import sys

from tests.helpers import ROOT, needs, run

ONLY_ON_A_GPU = {
    "torch.nn.functional.cross_entropy",
    "lightning.pytorch.strategies.strategy.Strategy.batch_to_device",
    "accelerate.data_loader.send_to_device",
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._next_data",
    "torch.utils.data._utils.pin_memory.pin_memory",
}


def listed():
    rows = [line.split("|")[1] for line in (ROOT / "docs/patches.md").read_text().splitlines() if "|" in line]
    return re.findall(
        r"`((?:aten::|(?:torch|lightning|accelerate|sys|strategy|trainer)\.)[\w.]+)`", " ".join(rows)
    )


@needs("torch", "2.14")  # the page names that release's methods
def test_the_page_lists_exactly_what_is_patched_and_nothing_stays():
    found = json.loads(
        run(sys.executable, "-m", "tests.invisible.namespaces", *listed()).stdout.splitlines()[-1]
    )
    methods = {name for name in found["during"] if name.endswith(".forward")}
    during = {name.replace("pytorch_lightning.", "lightning.pytorch.") for name in found["during"]}
    during = {name.replace("lightning_fabric.", "lightning.fabric.") for name in during}
    assert during - methods == set(found["listed"]) - ONLY_ON_A_GPU
    assert found["after"] == []
