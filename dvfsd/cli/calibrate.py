"""`dvfsd calibrate`.

A sweep runs synthetic kernels, or a job, at a range of clocks and records power and speed. A profile is
fitted to it: for each class of work, curves of power and time against the clock, which the daemon uses. A
lever is the driver's control by which the clock is set.
"""

import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.calibrate.comparison import terms_on_file
from dvfsd.calibrate.experiment import Experiment
from dvfsd.calibrate.fit import results
from dvfsd.calibrate.fit.cleaning import MIN_CLOCKS
from dvfsd.calibrate.sweep.plan import (
    COMMAND_CLOCKS,
    KERNEL_CLOCKS,
    Plan,
    carry_out,
    check_sweepable,
    plan_job,
    plan_kernels,
)
from dvfsd.calibrate.sweep.rows import DroppedRun, SweepRow, format_sweep, read_sweep
from dvfsd.calibrate.sweep.sweeper import TimedRun, compare_runs
from dvfsd.cli.calibrate_summary import print_summary
from dvfsd.cli.choosing import SimulateOption, open_gpus
from dvfsd.cli.common import JsonOption, SimulationConfigOption
from dvfsd.cli.comparisons import comparison_text
from dvfsd.cli.rig import SIMULATED_JOB_HELP, launcher, node_and_command, open_experiment
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.load import DEFAULTS
from dvfsd.config.matching import lever_of
from dvfsd.config.profiles import calibrated_dir
from dvfsd.config.schema import Config
from dvfsd.gpu.records import Lever


def calibrate(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help=f"Sweep this job, not the kernels. {SIMULATED_JOB_HELP}"),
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
            metavar="N",
            min=MIN_CLOCKS,
            max=100,
            help=f"How many clocks. Default: {KERNEL_CLOCKS}, or {COMMAND_CLOCKS} for a job.",
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before changing the clock.")] = False,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Measure a GPU at a range of clocks, or read such a sweep, and write its profile."""
    settings = load_config_or_defaults(config, simulated=simulate)
    if sweep:
        if command or kernel or clocks or simulate:
            raise InputError("--from measures nothing, so it takes no job, --kernel, --clocks or --simulate.")
        incomplete: list[DroppedRun] = []
        rows = results.rows_of_one_card(sweep, read_sweep(sweep, drop=incomplete.append), card)
        folder = _default_dir(settings, results.is_simulated(rows))
        profile = output or folder / results.file_name(rows[0].card)
        written = results.write_results(rows, results.match_sweep(rows), profile, sweep, incomplete)
        print_summary(written, [], settings, json)
        return
    if card:
        raise InputError("--card chooses among the cards of a sweep. To choose a GPU to measure, use --gpu.")
    node, job = node_and_command(command or [], simulate)
    if job and kernel:
        raise InputError("a sweep runs either kernels or a job. Leave out --kernel or the job.")
    with open_experiment(node) as experiment:
        rig = experiment.rig
        chosen, *others = open_gpus(rig.driver, [gpu])
        if others:
            raise InputError("calibrate measures one GPU at a time. Give --gpu one index or UUID.")
        lever = lever_of(chosen.card, settings)
        check_sweepable(chosen, lever)
        if job:
            plan = plan_job(chosen, launcher(rig, job), Path(job[0]).name, clocks)
        else:
            plan = plan_kernels(rig, chosen, open_gpus(rig.driver, None), kernel or [], clocks)
        # A sweep of part of the work gets a file of its own, so that it does not replace a full one.
        part = [Path(word).name for word in job[:2]] or kernel or []
        name = results.file_name(chosen.card.name, chosen.card.uuid.removeprefix("GPU-")[:8], *part)
        profile = output or _default_dir(settings, simulate) / name
        results.check_writable(profile)
        # The runs also test the daemon's slowdown estimator. It gets the profile from before the sweep,
        # since one fitted to these very runs would give it the answer.
        terms = terms_on_file(chosen.card, settings)
        _ask(plan, profile, yes)
        rows, timed_runs = _measure(experiment, plan, lever, profile.with_suffix(".partial.csv"))
    sweep = results.write_file(profile.with_suffix(".csv"), format_sweep(rows).encode())
    comparisons = compare_runs(terms, timed_runs)
    # The comparison is printed before the fit, since it is of use even if the fit refuses the sweep.
    if comparisons and not json:
        print(comparison_text(comparisons), end="\n\n")
    written = results.write_results(rows, results.match_card(chosen.card), profile, sweep)
    print_summary(written, comparisons, settings, json)


def _default_dir(config: Config, simulated: bool) -> Path:
    """A simulated sweep is written to the working directory, unless a state_dir was configured."""
    return Path() if simulated and config.state_dir == DEFAULTS.state_dir else calibrated_dir(config)


def _ask(plan: Plan, profile: Path, yes: bool) -> None:
    card, clocks_mhz = plan.gpu.card, plan.clocks_mhz
    if plan.seconds is None:
        cost = f"run {len(clocks_mhz) + 1} times"  # A job first runs once with no cap, to warm up.
    else:
        cost = f"take about {_duration(plan.seconds)}"
    lines = [
        f"GPU {card.index} ({card.name}): {len(clocks_mhz)} clocks from {clocks_mhz[0]} to {clocks_mhz[-1]} "
        f"MHz, over {', '.join(plan.workloads)}, which will {cost}.",
        *(f"GPU {peer.card.index} will receive its transfers." for peer in plan.peers),
        *(f"{path} will be replaced." for path in results.files_in_the_way(profile)),
    ]
    print("\n".join(map(printable, lines)), file=sys.stderr)
    if not yes:  # `typer.confirm` would echo to standard output, which may be JSON.
        print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise DvfsdError("nothing was changed. Answer y to go ahead, or pass --yes.")


def _measure(
    experiment: Experiment, plan: Plan, lever: Lever, partial: Path
) -> tuple[list[SweepRow], list[TimedRun]]:
    """Run the sweep. If it fails, save the rows so far in the file `partial`."""
    rows: list[SweepRow] = []
    times_s: list[float] = []

    def keep(row: SweepRow) -> None:
        rows.append(row)
        times_s.append(experiment.rig.now_s())
        _print_progress(row, times_s, len(plan.workloads) * len(plan.clocks_mhz))

    try:
        timed_runs = carry_out(experiment, plan, lever, keep)
    except DvfsdError:
        if rows:
            results.write_file(partial, format_sweep(rows).encode())
            print(printable(f"What was measured is in {partial}, for --from."), file=sys.stderr)
        raise
    return rows, timed_runs


def _print_progress(row: SweepRow, times_s: Sequence[float], total: int) -> None:
    done = len(times_s)
    line = f"{done}/{total} {row.workload} at {row.sm_mhz} MHz, {row.power_w:.0f} W"
    if 1 < done < total:  # The first includes the warm-up, so it says little about the rest.
        line += f"; about {_duration((times_s[-1] - times_s[0]) / (done - 1) * (total - done))} left"
    print(printable(line), file=sys.stderr)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
