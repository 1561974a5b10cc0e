"""`dvfsd bench`: what synthetic kernels achieve and cost on this node's GPUs."""

import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Annotated

import typer

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.calibrate.checks.bench import (
    Failure,
    Measurement,
    measure,
    power_spreads,
    rates_lost,
    stations_for,
)
from dvfsd.calibrate.checks.tuners import RunningTuner
from dvfsd.calibrate.kernels.catalogue import KERNELS, kernels_named
from dvfsd.calibrate.occupancy import occupant
from dvfsd.cli.choosing import (
    SIMULATED_NOTICE,
    GpusOption,
    NodeArgument,
    SimulateOption,
    open_gpus,
    simulated_node,
)
from dvfsd.cli.common import JsonOption, SimulationConfigOption, format_table, print_json
from dvfsd.cli.duration import seconds_in
from dvfsd.cli.rig import build_rig
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Card

SECONDS = 3.0
MAX_SECONDS = 86_400
SUSTAINED_SECONDS = 300.0  # Heat sinks take minutes to warm through.
SUSTAINED_INTERVALS = 10
SUSTAINED_KERNEL = "tensor"  # The hottest.
HEADER = ("kernel", "GPU", "rate", "watts", "per joule", "MHz", "°C", "throttled", "for heat", "class")
PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def bench(
    node: NodeArgument = None,
    gpus: GpusOption = None,
    kernel_names: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="NAME", help="Only this kernel; may be repeated. Default: all."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="For each kernel. Default: 3s; sustained, 5m.")
    ] = None,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Run long, and show what heat costs. Default kernel: tensor.")
    ] = False,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure each GPU with synthetic kernels. Changes no setting."""
    # No setting is used here. This only reports a bad configuration.
    load_config_or_defaults(config, simulated=simulate)
    usual_s = SUSTAINED_SECONDS if sustained else SECONDS
    seconds = usual_s if duration is None else seconds_in(duration)
    intervals = SUSTAINED_INTERVALS if sustained else 1
    if not intervals <= seconds <= MAX_SECONDS:
        raise InputError(f"--duration must be from {intervals} to {MAX_SECONDS} seconds.")
    kernels = kernels_named(kernel_names or ([SUSTAINED_KERNEL] if sustained else []), KERNELS) or KERNELS
    rig = build_rig(simulated_node(node, simulate))
    outcomes: list[Measurement | Failure] = []
    with closing(rig.driver):
        chosen = open_gpus(rig.driver, gpus)
        for gpu in chosen:
            _warn_if_disturbed(gpu)
        # A station is a GPU with the runner of its kernels.
        stations = stations_for(rig, chosen)
        for kernel in kernels:
            if any(station.runner.offers(kernel) for station in stations):
                print(f"Running {kernel.name} for {seconds:g} s.", file=sys.stderr)
                outcomes += measure(rig, stations, kernel, seconds, intervals)
            else:
                print(f"Skipping {kernel.name}, which the chosen GPUs cannot run.", file=sys.stderr)
    if not outcomes:
        raise DvfsdError(
            "nothing was measured. Choose other kernels with --kernel, or other GPUs with --gpu."
        )
    results = [each for each in outcomes if isinstance(each, Measurement)]
    failures = [each for each in outcomes if isinstance(each, Failure)]
    _report([gpu.card for gpu in chosen], results, failures, as_json=as_json)
    if failures:
        raise DvfsdError("\n".join(failure.problem for failure in failures))


def _warn_if_disturbed(gpu: Gpu) -> None:
    card = gpu.card
    if why := occupant(gpu):
        print(f"GPU {card.index} may not be measured alone: {why}.", file=sys.stderr)
    with suppress(DvfsdError):  # Most often, no daemon runs.
        if not card.simulated and RunningTuner().controls(card.uuid):
            print(f"GPU {card.index} may be capped by the daemon. Run `dvfsd hold` first.", file=sys.stderr)


def _report(
    cards: Sequence[Card], results: Sequence[Measurement], failures: Sequence[Failure], *, as_json: bool
) -> None:
    spreads, losses = power_spreads(results), rates_lost(results)
    simulated = any(card.simulated for card in cards)
    if as_json:
        print_json(
            {
                "simulated": simulated,
                "gpus": [{"index": card.index, "uuid": card.uuid, "name": card.name} for card in cards],
                "results": results,
                "power_spread_ratio": spreads,
                "sustained": losses,
                "failures": failures,
            }
        )
        return
    if simulated:
        print(SIMULATED_NOTICE)
    for name in dict.fromkeys(card.name for card in cards):
        print(f"GPU {', '.join(str(card.index) for card in cards if card.name == name)}: {printable(name)}")
    skipped = 0 if losses else 1  # Only a sustained run has a column for time.
    print(format_table(("from", *HEADER)[skipped:], [_cells(each)[skipped:] for each in results]))
    for name, spread in spreads.items():
        print(f"{name}: power differs by {spread:.1%} between GPUs.")
    for loss in losses:
        print(
            f"{loss.kernel} on GPU {loss.gpu}: its rate changed by {-loss.rate_lost_ratio:+.1%} over the run."
        )


def _cells(result: Measurement) -> list[object]:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    # Whether dvfsd put the kernel in another class of work than the one it was written to show.
    missed = result.built_for not in (None, result.work_class)
    return [
        f"{result.start_seconds:g} s",
        result.kernel,
        result.gpu,
        _scaled(result.work_per_second, f"{result.unit}/s"),
        shown(result.power_watts, ".0f"),
        _scaled(result.work_per_joule, result.unit),
        shown(result.sm_clock_mhz, ".0f"),
        shown(result.temperature_celsius, ".0f"),
        shown(result.throttled_ratio, ".0%"),
        shown(result.thermal_ratio, ".0%"),
        result.work_class.value
        + (f" (built for {result.built_for.value})" if result.built_for and missed else ""),
    ]


def _scaled(value: float | None, unit: str) -> str | None:
    if value is None:
        return None
    size, prefix = next(((size, prefix) for size, prefix in PREFIXES if value >= size), (1, ""))
    return f"{value / size:#.4g} {prefix}{unit}"
