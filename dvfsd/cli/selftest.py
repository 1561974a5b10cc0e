"""`dvfsd selftest`."""

from typing import Literal

from msgspec import Struct

from dvfsd.calibrate.gpus import lever_of, occupant
from dvfsd.calibrate.kernels import Rig
from dvfsd.calibrate.selftest import check_lever
from dvfsd.cli.choosing import GpusOption, NodeArgument, SimulateOption, open_gpus
from dvfsd.cli.common import ConfigOption, JsonOption, print_json
from dvfsd.cli.experiment import SIMULATED_NOTICE, Experiment, Interrupted, interruptible, open_experiment
from dvfsd.config.load import load_config
from dvfsd.config.schema import Config
from dvfsd.errors import DvfsdError, InputError
from dvfsd.gpu.protocol import Gpu
from dvfsd.records import Lever
from dvfsd.text import printable


class Outcome(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    lever: Lever
    result: Literal["passed", "failed", "skipped"]
    detail: str


def selftest(
    node: NodeArgument = None,
    gpu: GpusOption = None,
    simulate: SimulateOption = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Check that each empty GPU follows its lever, and put it back."""
    settings = load_config(config)
    outcomes = []
    with (
        open_experiment(simulate, [node] if node else []) as experiment,
        interruptible(experiment.rig) as rig,
    ):
        if experiment.command:
            raise InputError(f"{node!r} is not a simulated node. To choose a GPU, use --gpu.")
        for each in open_gpus(rig.driver, gpu):
            outcomes.append(outcome := _test(experiment, rig, each, settings))
            if not json:
                what = f"GPU {outcome.index} ({outcome.name}, {outcome.lever.value})"
                print(printable(f"{what} {outcome.result}: {outcome.detail}"), flush=True)
    results = [outcome.result for outcome in outcomes]
    passed = "passed" in results and "failed" not in results and not (gpu and "skipped" in results)
    if json:
        print_json({"simulated": simulate, "passed": passed, "gpus": outcomes})
    elif simulate:
        print(SIMULATED_NOTICE)
    if not passed:
        raise DvfsdError(
            f"the self-test did not pass: {results.count('failed')} failed and {results.count('skipped')} "
            f"could not be tested, of {len(results)}. Keep those GPUs in observe mode for now."
        )


def _test(experiment: Experiment, rig: Rig, gpu: Gpu, config: Config) -> Outcome:
    card, lever = gpu.card, lever_of(gpu.card, config)
    about = (card.index, card.uuid, card.name, lever)
    try:
        if lever is Lever.NONE:
            return Outcome(
                *about, "skipped", f"it has no lever ({card.no_lever_reason or 'see `dvfsd doctor`'})."
            )
        if why := occupant(gpu):
            return Outcome(*about, "skipped", f"{why}.")
        with experiment.borrow([card], "dvfsd selftest"):
            return Outcome(*about, "passed", check_lever(rig, gpu, experiment.journal, lever))
    except Interrupted:
        raise
    except DvfsdError as error:
        return Outcome(*about, "failed", str(error))
