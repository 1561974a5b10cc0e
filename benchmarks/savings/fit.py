"""python -m benchmarks.savings.fit SWEEPS_DIR: the simulator's model against measured sweeps.

For each card it prints the power model that fits best, and how far the shipped one lies from the sweeps.
Each program gets the knee, sharpness and intensity that suit it.
"""

import argparse
import math
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from benchmarks.savings.tables import Table
from dvfsd.base.errors import InputError
from dvfsd.sim.kernels import Kernel
from dvfsd.sim.specs import A100, RTX_8000, V100, CardSpec
from testbed.cards import P100
from testbed.figures import (
    Row,
    percent,
)
from testbed.sweeps import Program, load_suites

SUITES = {
    "V100": V100,
    "A100 (ali-a100)": A100,
    "RTX 8000 microbenchmarks (hkbu-dcgm)": RTX_8000,
    "P100 (hkbu-nvprof)": P100,
}
KERNEL_SOURCES = {
    "hkbu-dcgm/vectorAdd": "stream",
    "hkbu-dcgm/BlackScholes": "stencil",
    "hkbu-dcgm/matrixMul": "fp32",
    "geepafs-v100/ResN50": "training",
}
LOWEST_CLOCK_SHARE = 0.5  # No policy goes lower, and V100s slow their memory there.
KNEES = [0.05 * 1.04**step for step in range(115)]
SHARPNESSES = (1, 1.5, 2, 3, 4, 6, 8, 12, 20)


def _clocks(program: Program) -> list[int]:
    return [row.sm_mhz for row in program.rows if row.sm_mhz >= LOWEST_CLOCK_SHARE * program.spec.boost_mhz]


def _rms(errors: Iterable[float]) -> float:
    return math.sqrt(fmean(error**2 for error in errors))


def fit_time(program: Program, spec: CardSpec) -> tuple[float, Kernel]:
    """The error of the best shape, and a kernel of that shape with the program's memory traffic."""
    top_share = program.spec.boost_mhz / spec.boost_mhz
    speeds = [(mhz / spec.boost_mhz, program.at(spec, mhz).speed) for mhz in _clocks(program)]

    def error(kernel: Kernel) -> float:
        top_time = kernel.relative_time(top_share)
        return _rms(kernel.relative_time(share) / top_time * speed - 1 for share, speed in speeds)

    kernel = min((Kernel(knee, sharpness, 0) for knee, sharpness in product(KNEES, SHARPNESSES)), key=error)
    dram = program.at(spec, program.spec.boost_mhz).dram * kernel.relative_time(top_share)
    return error(kernel), replace(kernel, dram=dram)


def fit_power(program: Program, kernel: Kernel, spec: CardSpec) -> tuple[float, float]:
    """The error at the best intensity, and that intensity. Power is linear in it."""
    terms = []
    for mhz in _clocks(program):
        measured_w = program.at(spec, mhz).power_w
        base_w, full_w = (replace(kernel, intensity=each).at(spec, mhz).power_w for each in (0, 1))
        terms.append(((full_w - base_w) / measured_w, 1 - base_w / measured_w))
    intensity = max(sum(slope * gap for slope, gap in terms) / sum(slope**2 for slope, _ in terms), 0)
    return _rms(slope * intensity - gap for slope, gap in terms), intensity


def best_power_model(shapes: Sequence[tuple[Program, Kernel]], spec: CardSpec) -> CardSpec:
    """Move one number at a time while that helps. The sweeps cannot tell the other numbers apart."""

    def error(candidate: CardSpec) -> float:
        return fmean(fit_power(program, kernel, candidate)[0] for program, kernel in shapes)

    steps = {"knee_mhz": 25, "floor_voltage": 0.01}
    while True:
        neighbours = [
            replace(spec, power=replace(spec.power, **{name: getattr(spec.power, name) + sign * step}))
            for (name, step), sign in product(steps.items(), (-1, 1))
        ]
        better = min([spec, *neighbours], key=error)
        if better is spec:
            return spec
        spec = better


def card_row(programs: Sequence[Program], spec: CardSpec) -> Row:
    time_errors, kernels = zip(*(fit_time(program, spec) for program in programs), strict=True)
    shapes = list(zip(programs, kernels, strict=True))
    power_errors = [fit_power(program, kernel, spec)[0] for program, kernel in shapes]
    best = best_power_model(shapes, spec).power
    return {
        "Card": spec.name,
        "Programs": str(len(programs)),
        "Time error, median and worst": f"{percent(median(time_errors))}, {percent(max(time_errors))}",
        "Power error, median and worst": f"{percent(median(power_errors))}, {percent(max(power_errors))}",
        "Best knee and floor": f"{best.knee_mhz} MHz, {best.floor_voltage:.2f}",
    }


def kernel_row(program: Program) -> Row:
    error, kernel = fit_time(program, V100)
    return {
        "Kernel": KERNEL_SOURCES[program.name],
        "Program": program.name,
        "Knee": f"{kernel.knee:.2f}",
        "Sharpness": f"{kernel.sharpness:g}",
        "Time error": percent(error),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.savings.fit", description=__doc__)
    parser.add_argument("sweeps", type=Path, metavar="SWEEPS_DIR")
    try:
        suites = {suite.name: suite.programs for suite in load_suites(parser.parse_args().sweeps)}
    except InputError as error:
        parser.error(str(error))
    source = "Fitted to other people's measured curves. An error is one program's root mean square."
    print(Table("Cards", source, [card_row(suites[name], SUITES[name]) for name in SUITES if name in suites]))
    programs = [program for name in suites if name.startswith("V100") for program in suites[name]]
    print(Table("Kernels", source, [kernel_row(each) for each in programs if each.name in KERNEL_SOURCES]))


if __name__ == "__main__":
    main()
