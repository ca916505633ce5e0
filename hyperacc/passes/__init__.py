"""One optimisation per file, and the order in which they apply."""

from hyperacc.passes import fuse
from hyperacc.passes.base import Declined, Job, Pass, Phase
from hyperacc.passes.channels_last import ChannelsLast
from hyperacc.passes.collector import Collector
from hyperacc.passes.compiling import Compile
from hyperacc.passes.loader import Loader
from hyperacc.passes.malloc import KeepMapped
from hyperacc.passes.optimizer import FusedStep
from hyperacc.passes.thp import HugePages

PASSES: tuple[type[Pass], ...] = (
    Collector,
    HugePages,
    KeepMapped,
    fuse.RMSNorm,
    fuse.Matmul,
    fuse.Conv,
    ChannelsLast,
    Compile,
    FusedStep,
    Loader,
)

__all__ = ["PASSES", "Declined", "Job", "Pass", "Phase"]
