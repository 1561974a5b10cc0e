"""A shared power budget against an equal split, with two hungry and two light jobs on four cards.

Run it as `python -m benchmarks.power`. The cards are the simulator's, so every figure is from a model.
"""

import math
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.cli.common import format_table
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import A100, H100, V100, CardSpec
from dvfsd.sim.world import World

RUN_S = 300.0
CARDS = {"V100": V100, "A100": A100, "H100": H100}
BUDGET_SHARES = (0.5, 0.65)  # Of the four cards' default limits.
PAIRS = (("tensor", "host_transfer"), ("tensor", "decode"), ("fp32", "launches"))  # Hungry, then light.


class Scene:
    def __init__(self, spec: CardSpec, kernels: list[str]) -> None:
        self.now_s = 0.0
        self.node = World(lambda: self.now_s).add_node([spec] * len(kernels))
        for index, kernel in enumerate(kernels):
            self.node.start([Step(KERNELS[kernel])], [index])

    def work_s(self) -> list[float]:
        return [self.node.truth(card.card.index).work_s for card in self.node.cards]


def with_equal_limits(scene: Scene, limit_w: float) -> list[float]:
    for card in scene.node.cards:
        scene.node.controls(card.card.index).set_power_limit(limit_w)
    scene.now_s = RUN_S
    return scene.work_s()


def with_dvfsd(scene: Scene, budget_w: float) -> tuple[list[float], float]:
    """The work done, and the highest sum of the limits after any write once they were all applied."""
    node = scene.node
    sums_w = []

    def note_sum(*_: object) -> None:
        if scene.now_s:
            sums_w.append(sum(card.limit_w for card in node.cards))

    with tempfile.TemporaryDirectory() as folder:
        # With no slowdown allowed the clock policy sets no caps, which leaves the sharing to be judged.
        config = Config(
            mode=Mode.CONTROL,
            slowdown_budget=0.0,
            gpu_power_budget_watts=budget_w,
            state_dir=Path(folder),
            profile_dir=Path(folder),
        )
        with closing(Stepper(Engine(config, load_profiles(config)), node.identify, note_sum)) as stepper:
            for index in range(len(node.cards)):
                stepper.add(node.open(index), node.controls(index), Journal(Path(folder)))
            for cycle in range(round(RUN_S / POLL_S) + 1):
                scene.now_s = cycle * POLL_S
                stepper.step(Instant(scene.now_s, scene.now_s))
            return scene.work_s(), max(sums_w)


def compare(name: str, hungry: str, light: str, share: float) -> tuple[list[str], bool]:
    spec = CARDS[name]
    kernels = [hungry, hungry, light, light]
    budget_w = math.floor(share * spec.limit_w) * len(kernels)
    unlimited = with_equal_limits(Scene(spec, kernels), spec.limit_w)
    equal = with_equal_limits(Scene(spec, kernels), budget_w / len(kernels))
    shared, highest_w = with_dvfsd(Scene(spec, kernels), budget_w)

    def throughput(work_s: list[float]) -> float:
        return sum(done / full for done, full in zip(work_s, unlimited, strict=True)) / len(kernels)

    gain = throughput(shared) / throughput(equal) - 1
    figures = [f"{throughput(equal):.1%}", f"{throughput(shared):.1%}", f"{gain:+.1%}", f"{highest_w:g}"]
    return [name, hungry, light, str(budget_w), *figures], highest_w <= budget_w and round(gain, 3) >= 0


def main() -> None:
    results = [compare(name, *pair, share) for name in CARDS for pair in PAIRS for share in BUDGET_SHARES]
    print(
        f"From a model: simulated cards, {RUN_S:g} s. Throughput is the jobs' mean share of unlimited speed."
    )
    header = ["card", "hungry", "light", "budget W", "equal split", "dvfsd", "gain", "highest sum W"]
    print(format_table(header, [row for row, _ in results]))
    if not all(passed for _, passed in results):
        sys.exit("The limits summed to more than a budget, or sharing lost to the equal split.")


if __name__ == "__main__":
    main()
