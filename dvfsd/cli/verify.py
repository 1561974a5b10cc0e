"""`dvfsd verify`: check the daemon's estimates of saving and slowdown by timing a real job.

The job runs by turns held, which is at full speed, and tuned, which is with the daemon choosing the clock.
The tuner is that daemon: the running one, or one in this process for a simulation. The rig is the node's
driver with its clock, and the terms are the settings in force for a GPU.
"""

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from dvfsd import __version__
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.calibrate.checks.tuners import RunningTuner, SteppedTuner
from dvfsd.calibrate.checks.verify import (
    Estimate,
    ObservedRun,
    Outcome,
    RunSummary,
    Tuner,
    alternate,
    compare,
    compare_fixed_caps,
)
from dvfsd.calibrate.comparison import terms_on_file
from dvfsd.calibrate.experiment import Experiment, interruptible
from dvfsd.calibrate.occupancy import occupant
from dvfsd.calibrate.rig import Rig
from dvfsd.calibrate.simulated import second_reader
from dvfsd.cli.choosing import SIMULATED_NOTICE, GpusOption, SimulateOption, open_gpus
from dvfsd.cli.common import JsonOption, SimulationConfigOption, format_table, print_json, rounded_share
from dvfsd.cli.comparisons import comparison_fields, comparison_text
from dvfsd.cli.rig import SIMULATED_JOB_HELP, launcher, node_and_command, open_experiment
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.load import config_hash
from dvfsd.config.matching import for_card
from dvfsd.config.records import Mode, PolicyName
from dvfsd.config.schema import Config
from dvfsd.config.values import format_budget
from dvfsd.estimate.ranges import Ranged
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Card
from dvfsd.sim.world import SimNode

SHORT_RUN_S = 120.0  # The adaptive policy spends a good part of a shorter run on finding its clock.


def verify(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND", help=f"The job and its arguments. {SIMULATED_JOB_HELP}"),
    ],
    runs: Annotated[
        int, typer.Option(metavar="N", min=2, max=100, help="How many runs held, and how many tuned.")
    ] = 3,
    gpu: GpusOption = None,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Time a job with the daemon held and tuning, and compare that with what dvfsd claims."""
    defaults = Config(mode=Mode.CONTROL if simulate else Mode.OBSERVE)
    settings = load_config_or_defaults(config, defaults, simulated=simulate)
    node, job = node_and_command(command, simulate)
    if not job:
        raise InputError("no job was given. Put it last, like `dvfsd verify -- ./job`.")
    with open_experiment(node) as experiment:
        launch = launcher(experiment.rig, job)
        gpus = open_gpus(experiment.rig.driver, gpu or (["0"] if simulate else None))
        occupied = [each for each in gpus if occupant(each)]
        # Unless GPUs were named, leave out those with others' work, provided that any are left.
        if not gpu:
            gpus = [each for each in gpus if each not in occupied] or gpus
        terms = {each.card.uuid: terms_on_file(each.card, settings) for each in gpus}
        with (
            experiment.reserve([each.card for each in gpus]),
            _tuner(experiment, gpus, settings) as (tuner, tuned_rig),
            interruptible(tuned_rig) as rig,
        ):
            if not any(tuner.controls(each.card.uuid) for each in gpus):
                raise DvfsdError(
                    "the daemon only observes these GPUs, so no run would be tuned. "
                    "They need `mode: control`, a lever and no hold; see `dvfsd status`."
                )
            # Named GPUs become the job's CUDA_VISIBLE_DEVICES. An empty list leaves that variable alone.
            visible = [each.card for each in gpus] if gpu else []
            every_run = alternate(rig, tuner, launch, gpus, visible, runs)
            _warm_up, *watched = _with_progress(every_run, 2 * runs + 1)
    done = [each.run for each in watched]
    comparisons = compare_fixed_caps(terms, Path(job[0]).name, watched)
    used = [each for each in gpus if each.card.uuid in done[-1].uuids]
    cards, result = [each.card for each in used], compare(done)
    notes = [SIMULATED_NOTICE] if simulate else []
    notes += [
        f"GPU {each.card.index} was not empty, so others' work counts too."
        for each in used
        if each in occupied
    ]
    adaptive = any(for_card(settings, card).policy is PolicyName.ADAPTIVE for card in cards)
    if adaptive and result.held.seconds.mean < SHORT_RUN_S:
        notes.append(
            f"A job that runs for over {SHORT_RUN_S:.0f} s gives the adaptive policy time to settle."
        )
    if not comparisons:
        notes.append("No run had a fixed cap. `dvfsd calibrate -- COMMAND` tests the estimator cap by cap.")
    if json:
        about = {"version": __version__, "simulated": simulate, "command": job}
        listed = [{"index": card.index, "uuid": card.uuid, "name": card.name} for card in cards]
        compared = comparison_fields(comparisons)
        print_json({**about, "gpus": listed, **asdict(result), **compared, "runs": done, "notes": notes})
    else:
        by_cap = [comparison_text(comparisons), ""] if comparisons else []
        lines = [*_heading(job, cards, settings), "", _table(result), "", *by_cap, *notes]
        print("\n".join(lines).rstrip())


@contextmanager
def _tuner(experiment: Experiment, gpus: Sequence[Gpu], config: Config) -> Iterator[tuple[Tuner, Rig]]:
    """The daemon to check, and a rig whose `sleep` lets a simulated daemon run."""
    node = experiment.rig.driver
    if not isinstance(node, SimNode):
        yield RunningTuner(), experiment.rig
        return
    readers = [second_reader(node, each.card) for each in gpus]
    tuner = SteppedTuner(experiment.rig, readers, node.identify, experiment.journal, config)
    with closing(tuner):
        yield tuner, replace(experiment.rig, sleep=tuner.sleep)


def _with_progress(runs: Iterable[ObservedRun], total: int) -> Iterator[ObservedRun]:
    print(f"Running the job {total} times.", file=sys.stderr)
    for number, watched in enumerate(runs, 1):
        run = watched.run
        kind = "warm-up" if number == 1 else "tuned" if run.tuned else "held"
        print(
            f"Run {number} of {total}, {kind}: {run.seconds:.1f} s, {run.energy_joules:.0f} J",
            file=sys.stderr,
        )
        yield watched


def _heading(command: Sequence[str], cards: Sequence[Card], config: Config) -> Iterator[str]:
    yield printable(f"dvfsd {__version__} verify -- {shlex.join(command)}")
    yield f"Configuration on file: {config_hash(config)}"
    for card in cards:
        settings = for_card(config, card)
        budget = f"{format_budget(settings.slowdown_budget)} of {settings.slowdown_of.words}"
        ignored = settings.policy.ignores_budget(latency_sensitive=settings.latency_sensitive)
        terms = "which ignores the budget" if ignored else f"budget {budget}"
        yield printable(f"GPU {card.index}: {card.name}, policy {settings.policy.value}, {terms}")


def _table(result: Outcome) -> str:
    def side(name: str, runs: RunSummary) -> list[str]:
        time, energy = runs.seconds, runs.energy_joules
        return [
            f"{name}, {time.runs} runs",
            f"{time.mean:.2f} s +/- {time.deviation:.2f}",
            f"{energy.mean:.0f} J +/- {energy.deviation:.0f}",
        ]

    def change(estimate: Estimate, sign: int) -> str:
        return f"{sign * estimate.measured:+.1%} +/- {100 * estimate.standard_error:.1f}"

    def claim(estimate: Estimate, sign: int) -> str:
        shown = Ranged(estimate.claimed, estimate.claimed_low, estimate.claimed_high).shown
        return " to ".join(f"{rounded_share(sign * each):+.1%}" for each in shown)

    slowdown, saving = result.slowdown_ratio, result.saving_ratio
    rows = [
        side("held", result.held),
        side("tuned", result.tuned),
        ["change by stopwatch and meter", change(slowdown, 1), change(saving, -1)],
        ["change that dvfsd claimed", claim(slowdown, 1), claim(saving, -1)],
    ]
    legend = "+/- is the standard deviation between runs, and for a change its standard error."
    return f"{format_table(['', 'run time', 'GPU energy'], rows)}\n\n{legend}"
