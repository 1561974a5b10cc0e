"""python -m benchmarks.savings.picture FILE: draw the method at work on a recorded job."""

import argparse
from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.figure import Figure

from dvfsd.sim.jobs import Step
from dvfsd.sim.recorded import RECORDINGS, ROW_S
from dvfsd.sim.specs import H100
from testbed.figures import TARGET_BUDGET
from testbed.harness import control, tuned
from testbed.scenarios.recorded import Played

ROWS_A_POINT = 20
TUNED, UNTUNED = "#1b6ca8", "#9aa0a6"


def draw(name: str) -> Figure:
    steps, starts_s = Played(name, duration_s=240).steps(), []

    def script(now: Callable[[], float]) -> Iterator[Step]:
        for step in steps:
            starts_s.append(now())
            yield step

    written_s, caps = zip((0.0, None), *tuned([H100], script, control(), name).cards[0].caps, strict=True)
    caps_mhz = [caps[bisect_right(written_s, start_s) - 1] or H100.boost_mhz for start_s in starts_s]
    capped = [step.work.at(H100, mhz) for step, mhz in zip(steps, caps_mhz, strict=True)]
    uncapped = [step.work.at(H100, H100.boost_mhz) for step in steps]

    figure = Figure(figsize=(9, 6), layout="constrained")
    figure.suptitle(f"{name}: recorded on an H100, with a modelled answer to the cap")
    clock, power, slowdown = figure.subplots(3, sharex=True)
    clock.step(starts_s, caps_mhz, where="post", color=TUNED)
    clock.set_ylabel("Cap, MHz")
    for activities, colour, label in (
        (uncapped, UNTUNED, "The same work with no cap"),
        (capped, TUNED, "Under dvfsd"),
    ):
        watts = np.reshape([each.power_w for each in activities], (-1, ROWS_A_POINT)).mean(axis=1)
        power.plot(starts_s[::ROWS_A_POINT], watts, color=colour, label=label)
    power.set_ylabel("Power, W")
    power.margins(y=0.3)
    power.legend(loc="lower right", ncols=2)
    busy_s, work_s = (np.cumsum([ROW_S * e.busy / e.speed for e in each]) for each in (capped, uncapped))
    slowdown.plot(starts_s, 100 * (busy_s / work_s - 1), color=TUNED)
    slowdown.axhline(100 * TARGET_BUDGET, color=UNTUNED, linestyle="--", label="Budget")
    slowdown.set(ylabel="Slowdown so far, %", xlabel="Seconds", xlim=(0, starts_s[-1]))
    slowdown.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.savings.picture", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--job", choices=RECORDINGS, default="serve_chat_medium")
    arguments = parser.parse_args()
    draw(arguments.job).savefig(arguments.file, dpi=100)
