"""`dvfsd selftest`.

A lever is the driver's control by which dvfsd slows a GPU, such as locked clocks or the power limit.
"""

from dvfsd.base.errors import DvfsdError
from dvfsd.base.text import printable
from dvfsd.calibrate.checks.selftest import check_gpu
from dvfsd.calibrate.experiment import interruptible
from dvfsd.cli.choosing import (
    SIMULATED_NOTICE,
    GpusOption,
    NodeArgument,
    SimulateOption,
    open_gpus,
    simulated_node,
)
from dvfsd.cli.common import JsonOption, SimulationConfigOption, print_json
from dvfsd.cli.rig import open_experiment
from dvfsd.cli.settings import load_config_or_defaults


def selftest(
    node: NodeArgument = None,
    gpu: GpusOption = None,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Check that each empty GPU follows its lever, and put it back."""
    settings = load_config_or_defaults(config, simulated=simulate)
    outcomes = []
    with (
        open_experiment(simulated_node(node, simulate)) as experiment,
        interruptible(experiment.rig) as rig,
    ):
        for each in open_gpus(rig.driver, gpu):
            outcomes.append(outcome := check_gpu(experiment, rig, each, settings))
            if not json:
                what = f"GPU {outcome.index} ({outcome.name}, {outcome.lever.value})"
                print(printable(f"{what} {outcome.result}: {outcome.detail}"), flush=True)
    results = [outcome.result for outcome in outcomes]
    # A GPU that could not be tested fails the self-test only if it was asked for by name.
    passed = "passed" in results and "failed" not in results and not (gpu and "skipped" in results)
    if json:
        print_json({"simulated": simulate, "passed": passed, "gpus": outcomes})
    elif simulate:
        print(SIMULATED_NOTICE)
    if not passed:
        raise DvfsdError(
            f"the self-test did not pass: {results.count('failed')} failed and {results.count('skipped')} "
            f"could not be tested, of {len(results)}. Keep those GPUs in observe mode until they pass."
        )
