"""What a sweep will do, so that the operator can be asked first, and then doing it.

A sweep measures time and power at a series of clocks on one GPU, for synthetic kernels or the operator's own
job. A lever is the driver's control that sets the clock, and the actuator applies it and undoes it on exit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from dvfsd.actuator.actuator import CLOCK_LEVERS, Actuator
from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.command import Launch
from dvfsd.calibrate.experiment import Experiment, interruptible
from dvfsd.calibrate.fit.cleaning import MIN_CLOCKS
from dvfsd.calibrate.kernels.catalogue import IDLE, KERNELS, kernels_named
from dvfsd.calibrate.occupancy import occupant
from dvfsd.calibrate.rig import Rig
from dvfsd.calibrate.sweep.rows import SweepRow
from dvfsd.calibrate.sweep.sweeper import Sweeper, TimedRun, kernel_seconds, sweep_clocks
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Lever

# Kernels are swept at this many clocks. That makes steps of 3% of the top clock, which find the least energy
# to within a percentage point.
KERNEL_CLOCKS = 20
COMMAND_CLOCKS = 8  # A job is swept at only this many clocks, since each costs a whole run.
# The ladder-N kernels, which mix memory traffic with arithmetic, are left out since they lie between stream
# and fp32. So is gpu-to-host, which behaves as host-to-gpu does.
DEFAULT_KERNELS = ("fp16", "fp32", "fp64", "tensor", "stream", "host-to-gpu", "peer", "idle")


class Plan(Struct, frozen=True):
    gpu: Gpu
    clocks_mhz: Sequence[int]
    workloads: Sequence[str]
    run: Callable[[Sweeper], Iterator[SweepRow]]
    seconds: float | None = None  # None for the user's own job, whose length is not known.
    peers: Sequence[Gpu] = ()  # The other end of GPU-to-GPU transfers. Its clock is left alone.


def check_sweepable(gpu: Gpu, lever: Lever) -> None:
    if lever not in CLOCK_LEVERS or len(gpu.card.clocks_mhz) < MIN_CLOCKS:
        raise DvfsdError(f"GPU {gpu.card.index} has no lever that sets its clock. `dvfsd doctor` says why.")
    _check_empty(gpu)


def plan_job(gpu: Gpu, launch: Launch, name: str, clocks: int | None) -> Plan:
    clocks_mhz = sweep_clocks(gpu.card, clocks or COMMAND_CLOCKS)
    return Plan(gpu, clocks_mhz, [name], lambda sweeper: sweeper.over_command(launch, name))


def plan_kernels(rig: Rig, gpu: Gpu, node: Iterable[Gpu], names: Sequence[str], clocks: int | None) -> Plan:
    """Plan a sweep of the named kernels or, with no names, of the default ones that the card can run."""
    wanted = kernels_named(names or DEFAULT_KERNELS, (*KERNELS, IDLE))
    peer = next((other for other in node if other.card.uuid != gpu.card.uuid and not occupant(other)), None)
    runner = rig.runner(gpu.card, peer.card if peer else None)
    kernels = [kernel for kernel in wanted if runner.offers(kernel)]
    if names and (missing := [kernel.name for kernel in wanted if kernel not in kernels]):
        raise DvfsdError(f"GPU {gpu.card.index} cannot run {', '.join(missing)}. Leave that out.")
    clocks_mhz = sweep_clocks(gpu.card, clocks or KERNEL_CLOCKS)
    workloads = [kernel.name for kernel in kernels]
    return Plan(
        gpu,
        clocks_mhz,
        workloads,
        lambda sweeper: sweeper.over_kernels(runner, kernels),
        seconds=len(kernels) * kernel_seconds(len(clocks_mhz)),
        peers=[peer] if peer and "peer" in workloads else [],
    )


def carry_out(
    experiment: Experiment, plan: Plan, lever: Lever, on_row: Callable[[SweepRow], None]
) -> list[TimedRun]:
    """Run the sweep, give each row to `on_row`, and return the timed runs.

    Rows go to a callback, since a generator that its caller dropped would leave the cap in place.
    """
    card, gpus = plan.gpu.card, [plan.gpu, *plan.peers]
    for gpu in gpus:
        _check_empty(gpu)  # The operator may have taken a long time to confirm.
    with (
        interruptible(experiment.rig) as rig,
        experiment.borrow([gpu.card for gpu in gpus], "dvfsd calibrate"),
        Actuator(card, rig.driver.controls(card.index), experiment.journal, lever) as actuator,
    ):
        sweeper = Sweeper(rig, plan.gpu, actuator, plan.clocks_mhz)
        for row in plan.run(sweeper):
            on_row(row)
    return sweeper.timed_runs


def _check_empty(gpu: Gpu) -> None:
    if why := occupant(gpu):
        raise DvfsdError(f"cannot sweep GPU {gpu.card.index}: {why}. Wait, or choose another with --gpu.")
