"""`dvfsd calibrate`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from dvfsd.actuator.actuator import CLOCK_LEVERS, Actuator
from dvfsd.calibrate import results
from dvfsd.calibrate.cleaning import MIN_CLOCKS
from dvfsd.calibrate.gpus import lever_of, occupant
from dvfsd.calibrate.kernels import IDLE, KERNELS, Kernel
from dvfsd.calibrate.sweep import SweepRow, format_sweep, read_sweep
from dvfsd.calibrate.sweeper import Sweeper, kernel_seconds, sweep_clocks
from dvfsd.cli.calibrate_summary import print_summary
from dvfsd.cli.choosing import SimulateOption, open_gpus
from dvfsd.cli.common import ConfigOption, JsonOption
from dvfsd.cli.experiment import Experiment, interruptible, open_experiment
from dvfsd.config.load import DEFAULTS, load_config
from dvfsd.config.profiles import calibrated_dir
from dvfsd.config.schema import Config
from dvfsd.config.values import quoted, suggest
from dvfsd.errors import DvfsdError, InputError
from dvfsd.gpu.protocol import Gpu
from dvfsd.records import Card
from dvfsd.text import printable

KERNEL_CLOCKS = 20  # Steps of 3% of the top clock, which find the least energy to within a point.
COMMAND_CLOCKS = 8  # Each costs a whole run.
# The ladder lies between these, and the two directions of PCIe behave alike.
DEFAULT_KERNELS = ("fp16", "fp32", "fp64", "tensor", "stream", "host-to-gpu", "peer", "idle")


class Plan(Struct, frozen=True):
    clocks_mhz: Sequence[int]
    workloads: int
    description: str
    run: Callable[[Sweeper], Iterator[SweepRow]]
    peers: Sequence[Card] = ()  # The other end of GPU-to-GPU transfers. Its clock is left alone.


def calibrate(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="Sweep this job, not the kernels.")
    ] = None,
    sweep: Annotated[
        Path | None, typer.Option("--from", metavar="SWEEP", help="Fit this sweep, and touch no GPU.")
    ] = None,
    card: Annotated[str | None, typer.Option(metavar="NAME", help="Which of that sweep's cards.")] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="PROFILE", help="Default: a file in state_dir/profiles.")
    ] = None,
    gpu: Annotated[str, typer.Option("--gpu", metavar="GPU", help="An index or a UUID.")] = "0",
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this kernel. May be repeated.")
    ] = None,
    clocks: Annotated[
        int | None,
        typer.Option(
            min=MIN_CLOCKS, max=100, help=f"Default: {KERNEL_CLOCKS}, or {COMMAND_CLOCKS} for a job."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before changing the clock.")] = False,
    simulate: SimulateOption = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Measure a GPU at a range of clocks, or read such a sweep, and write its profile."""
    settings = load_config(config)
    if sweep:
        if command or kernel or clocks or simulate:
            raise InputError("--from measures nothing, so it takes no job, --kernel, --clocks or --simulate.")
        rows = results.rows_of_one_card(sweep, read_sweep(sweep), card)
        folder = _default_dir(settings, results.is_simulated(rows))
        profile = output or folder / results.file_name(rows[0].card)
        print_summary(results.write_results(rows, results.match_sweep(rows), profile, sweep), settings, json)
        return
    if card:
        raise InputError("--card chooses among the cards of a sweep. To choose a GPU to measure, use --gpu.")
    with open_experiment(simulate, command or []) as experiment:
        chosen = _choose_gpu(experiment, gpu, settings)
        plan = _plan(experiment, chosen.card, kernel or [], clocks)
        # A sweep of part of the work gets a file of its own, so that it does not replace a full one.
        part = [Path(word).name for word in experiment.command[:2]] or kernel or []
        name = results.file_name(chosen.card.name, chosen.card.uuid.removeprefix("GPU-")[:8], *part)
        profile = output or _default_dir(settings, simulate) / name
        results.check_writable(profile)
        _ask(chosen.card, plan, yes)
        rows = _measure(experiment, chosen, plan, settings, profile.with_suffix(".partial.csv"))
    sweep = results.write_file(profile.with_suffix(".csv"), format_sweep(rows).encode())
    print_summary(
        results.write_results(rows, results.match_card(chosen.card), profile, sweep), settings, json
    )


def _default_dir(config: Config, simulated: bool) -> Path:
    """A rehearsal leaves the system's directory alone."""
    return Path() if simulated and config.state_dir == DEFAULTS.state_dir else calibrated_dir(config)


def _choose_gpu(experiment: Experiment, wanted: str, config: Config) -> Gpu:
    gpu, *others = open_gpus(experiment.rig.driver, [wanted])
    if others:
        raise InputError("calibrate measures one GPU at a time. Give --gpu one index or UUID.")
    if lever_of(gpu.card, config) not in CLOCK_LEVERS or len(gpu.card.clocks_mhz) < MIN_CLOCKS:
        raise DvfsdError(f"GPU {gpu.card.index} has no lever that sets its clock. `dvfsd doctor` says why.")
    _refuse_if_occupied(gpu)
    return gpu


def _refuse_if_occupied(gpu: Gpu) -> None:
    if why := occupant(gpu):
        raise DvfsdError(f"cannot sweep GPU {gpu.card.index}: {why}. Wait, or choose another with --gpu.")


def _plan(experiment: Experiment, card: Card, kernel_names: Sequence[str], clocks: int | None) -> Plan:
    if experiment.command:
        if kernel_names:
            raise InputError("a sweep runs either kernels or a job. Leave out --kernel or the job.")
        launch, name = experiment.launcher(), Path(experiment.command[0]).name
        clocks_mhz = sweep_clocks(card, clocks or COMMAND_CLOCKS)
        description = f"{name!r}, which will run {len(clocks_mhz) + 1} times"
        return Plan(clocks_mhz, 1, description, lambda sweeper: sweeper.over_command(launch, name))
    wanted = list(map(_kernel, dict.fromkeys(map(str.lower, kernel_names or DEFAULT_KERNELS))))
    others = (each for each in open_gpus(experiment.rig.driver, []) if each.card.uuid != card.uuid)
    peer = next((each.card for each in others if not occupant(each)), None)
    runner = experiment.rig.runner(card, peer)
    kernels = [each for each in wanted if runner.offers(each)]
    if kernel_names and (missing := [each.name for each in wanted if each not in kernels]):
        raise DvfsdError(f"GPU {card.index} cannot run {', '.join(missing)}. Leave that out.")
    clocks_mhz = sweep_clocks(card, clocks or KERNEL_CLOCKS)
    duration = _duration(len(kernels) * kernel_seconds(len(clocks_mhz)))
    peers = [peer] if peer and _kernel("peer") in kernels else []
    names = (f"peer (to GPU {peers[0].index})" if each.name == "peer" else each.name for each in kernels)
    description = f"{', '.join(names)}, which will take about {duration}"
    return Plan(clocks_mhz, len(kernels), description, lambda s: s.over_kernels(runner, kernels), peers)


def _kernel(name: str) -> Kernel:
    known = {each.name: each for each in (*KERNELS, IDLE)}
    if name not in known:
        raise InputError(f"there is no kernel {quoted(name)}. {suggest(name, known)}")
    return known[name]


def _ask(card: Card, plan: Plan, yes: bool) -> None:
    clocks = f"{len(plan.clocks_mhz)} clocks from {plan.clocks_mhz[0]} to {plan.clocks_mhz[-1]} MHz"
    print(printable(f"GPU {card.index} ({card.name}): {clocks}, over {plan.description}."), file=sys.stderr)
    if not yes:
        print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise DvfsdError("nothing was changed. Answer y to go ahead, or pass --yes.")


def _measure(experiment: Experiment, gpu: Gpu, plan: Plan, config: Config, partial: Path) -> list[SweepRow]:
    card, journal = gpu.card, experiment.journal
    _refuse_if_occupied(gpu)  # The question may have waited for a long time.
    rows: list[SweepRow] = []
    times_s: list[float] = []
    try:
        with (
            interruptible(experiment.rig) as rig,
            experiment.borrow([card, *plan.peers], "dvfsd calibrate"),
            Actuator(card, rig.driver.controls(card.index), journal, lever_of(card, config)) as actuator,
        ):
            for row in plan.run(Sweeper(rig, gpu, actuator, plan.clocks_mhz)):
                rows.append(row)
                times_s.append(rig.now_s())
                _print_progress(row, times_s, plan.workloads * len(plan.clocks_mhz))
    except DvfsdError:
        if rows:
            results.write_file(partial, format_sweep(rows).encode())
            print(printable(f"What was measured is in {partial}, for --from."), file=sys.stderr)
        raise
    return rows


def _print_progress(row: SweepRow, times_s: Sequence[float], total: int) -> None:
    done = len(times_s)
    line = f"{done}/{total} {row.workload} at {row.sm_mhz} MHz, {row.power_w:.0f} W"
    if 1 < done < total:  # The first includes the warm-up, so it says little about the rest.
        line += f"; about {_duration((times_s[-1] - times_s[0]) / (done - 1) * (total - done))} left"
    print(printable(line), file=sys.stderr)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
