"""The node that a measuring command works on: the real one, or an empty simulated one.

A rig is a node's driver, with its clock and a way to run synthetic kernels. An experiment adds the journal,
in which each change to a GPU is recorded so that it can be undone after a crash.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import runtime_dir
from dvfsd.calibrate.command import Launch, run_command
from dvfsd.calibrate.experiment import Experiment
from dvfsd.calibrate.rig import Rig, Runner
from dvfsd.calibrate.simulated import JOB_S, simulated_job, simulated_rig
from dvfsd.cli.choosing import DEFAULT_NODE
from dvfsd.drivers import open_driver
from dvfsd.gpu.records import Card
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import NODES
from dvfsd.sim.world import SimNode

SIMULATED_JOB_HELP = (
    "A simulated job is given as `--simulate NODE -- WORK SECONDS`, "
    "such as `--simulate h100 -- training 60`. "
    f"NODE defaults to {DEFAULT_NODE}, and SECONDS to {JOB_S:.0f}. WORK is one of {', '.join(KERNELS)}."
)


def node_and_command(words: Sequence[str], simulate: bool) -> tuple[str | None, Sequence[str]]:
    """Split the words into the simulated node's name, which is None for a real node, and the job.

    The parser cannot tell the node after --simulate from the first word of a job.
    """
    if simulate and words and words[0] in NODES:
        return words[0], words[1:]
    return DEFAULT_NODE if simulate else None, words


def build_rig(node: str | None) -> Rig:
    return simulated_rig(node) if node else Rig(open_driver(), _cuda_runner, time.monotonic, time.sleep)


def launcher(rig: Rig, command: Sequence[str]) -> Launch:
    if isinstance(rig.driver, SimNode):
        return simulated_job(rig.driver, command)
    return partial(run_command, command)


@contextmanager
def open_experiment(node: str | None) -> Iterator[Experiment]:
    rig = build_rig(node)
    with ExitStack() as stack:
        # A simulated node dies with this process, so its entries must not reach a simulated daemon's journal.
        directory = Path(stack.enter_context(TemporaryDirectory())) if node else runtime_dir()
        stack.callback(rig.driver.close)
        experiment = Experiment(rig, Journal(directory), simulated=node is not None)
        try:
            yield experiment
        finally:
            for uuid in sorted(experiment.stranded()):
                print(f"{uuid} is not yet as it was found. Run `dvfsd restore`.", file=sys.stderr)


def _cuda_runner(card: Card, peer: Card | None = None) -> Runner:
    try:
        from dvfsd.calibrate.kernels.runner import CudaRunner
    except ImportError as error:
        raise DvfsdError(
            f"the synthetic kernels need CuPy, which could not be loaded ({' '.join(str(error).split())}). "
            f"Run `{sys.executable} -m pip install cupy-cuda12x`, or cupy-cuda13x if nvidia-smi shows "
            "CUDA 13. If dvfsd came from a package, build that again with EXTRAS=cuda12 or cuda13. "
            "`dvfsd calibrate -- ./job` needs no CuPy."
        ) from error
    return CudaRunner(card, peer)
