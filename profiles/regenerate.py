"""Rewrite the family profiles from published sweeps: python profiles/regenerate.py SWEEPS_FOLDER

Every measured number in them comes from here, through the fit that `dvfsd calibrate` uses, and every
assumption is spelt out here. generic.yaml holds no measurement, and is edited by hand.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.calibrate.fit.cleaning import clean_curve
from dvfsd.calibrate.fit.curves import ClassFit, Curve, fit_class, fit_sweep
from dvfsd.calibrate.fit.profile_text import Origin, format_profile, mean_of
from dvfsd.calibrate.sweep.rows import SweepRow, read_sweep
from dvfsd.config.schema import Match
from dvfsd.errors import DvfsdError
from dvfsd.records import CurvePoint, WorkClass

DCGM = "Qiang Wang et al. (github.com/blackjack2015/NV-DVFS-Benchmark)"
NVPROF = "Wang and Chu (github.com/HKBU-HPML: NV-DVFS-Benchmark and GPU-DVFS-Job-Schedule)"
GEEPAFS = "Yijia Zhang et al. (github.com/zyjopensource/GPU-DVFS-Dataset)"
ALI = "Ghazanfar Ali et al. (github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models)"
PERSEUS = "Jae-Won Chung et al. (github.com/ml-energy/zeus)"
UCL = "Mosè Giordano (github.com/giordano/gpu-power-frequency-benchmarks)"
FAU = "Ayesha Afzal et al. (github.com/AyeshaAfzal91/GPU-Energy-Sweetspot)"
ENERGAIZER = "Kyungmi Lee et al. (the EnergAIzer artifact)"

IDLE_FILES = {"A100": "idle-watts-by-mhz-a100-pcie.json", "H100": "idle-watts-by-mhz-h100.json"}

# Power falls about as far as on the V100 and A100, and levels off where the H100's idle power does.
HOPPER_MEMORY = tuple(
    CurvePoint(*point)
    for point in [
        (900, 0.66, 1.16),
        (1110, 0.69, 1.06),
        (1320, 0.74, 1.02),
        (1530, 0.83, 1.01),
        (1755, 0.92, 1.00),
        (1980, 1.00, 1.00),
    ]
)


class Part(Struct, frozen=True):
    """Some rows of one published sweep."""

    file: str
    card: str
    authors: str
    workloads: Sequence[str] = ("*",)
    declared: str = ""  # A class prefix, where the run time alone would mislead.


class Family(Struct, frozen=True):
    title: str
    match: Sequence[Match]
    top_clocks_mhz: Sequence[int]
    parts: Sequence[Part]
    caveat: str
    idle_card: str = ""  # Whose idle power was measured, if any card's of the family.
    assumed_memory: Curve = ()


FAMILIES = {
    "pascal": Family(
        "Pascal data-centre cards: P100, P40, P4.",
        [Match(architecture="pascal")],
        [1328],
        [Part("hkbu-nvprof.csv", "P100", NVPROF)],
        "The sweep has only five clocks, so the floors are coarse.",
    ),
    "pascal-geforce": Family(
        "Pascal GeForce and Titan cards: GTX 1080 Ti, Titan X.",
        [Match(architecture="pascal", name="*GTX*"), Match(architecture="pascal", name="*TITAN*")],
        [1911, 2000],
        [Part("hkbu-nvprof.csv", "GTX 1080 Ti", NVPROF)],
        "The sweep spans only 1600 to 2000 MHz and shows almost no saving, which is why these cards do not "
        "share the P100's profile.",
    ),
    "volta": Family(
        "Volta: V100, Titan V.",
        [Match(architecture="volta")],
        [1380, 1597],
        [
            Part("hkbu-dcgm.csv", "V100", DCGM, ["app/*"]),
            Part("hkbu-nvprof.csv", "V100", NVPROF),
            Part("geepafs-v100.csv", "V100 (300 W)", GEEPAFS),
        ],
        "Only the last sweep goes above 1380 MHz. No Titan V was measured.",
    ),
    "turing": Family(
        "Turing: RTX 8000, RTX 2080 Ti, T4.",
        [Match(architecture="turing")],
        [1710, 2175],
        [Part("hkbu-dcgm.csv", "RTX 8000", DCGM)],
        "The workloads are microbenchmarks. The sweep ends at 1710 MHz, so higher clocks are extrapolated.",
    ),
    "ampere": Family(
        "Ampere: A100, A30, A40, RTX 3090.",
        [Match(architecture="ampere")],
        [1410],
        [
            Part("ali-a100.csv", "A100", ALI, ["dgemm", "stream", "LAMMPS", "NAMD"]),
            Part("perseus.csv", "A100 SXM 80GB", PERSEUS),
            Part("ucl-giordano.csv", "A100 PCIe 80GB", UCL),
        ],
        "Only A100s were used. Ali's SPEC ACCEL runs are left out, as their times include the host's set-up.",
        idle_card="A100",
    ),
    "hopper": Family(
        "Hopper: H100, H200, GH200.",
        [Match(architecture="hopper")],
        [1755, 1980],
        [Part("fau-h200-spot.csv", "H200", FAU, declared="compute/")],
        "This is the thinnest of the profiles: 12 points whose power is good to 2 to 8%, and one of the two "
        "workloads meets its 600 W limit at 1410 MHz and ends there. `dvfsd calibrate` will do better.",
        idle_card="H100",
        assumed_memory=HOPPER_MEMORY,
    ),
}


def read_part(folder: Path, part: Part) -> list[SweepRow]:
    return [
        replace(row, workload=part.declared + row.workload)
        for row in read_sweep(folder / part.file)
        if row.card == part.card and any(fnmatchcase(row.workload, pattern) for pattern in part.workloads)
    ]


def idle_curve(folder: Path, card: str) -> Curve:
    watts_by_mhz = json.loads((folder / IDLE_FILES[card]).read_text())
    return clean_curve(
        [
            SweepRow(source="", card=card, workload="idle", sm_mhz=int(mhz), time_s=1.0, power_w=watts)
            for mhz, watts in watts_by_mhz.items()
        ]
    )


def fit_idle(folder: Path, family: Family) -> tuple[ClassFit, Origin]:
    if family.idle_card:
        fit = fit_class(WorkClass.IDLE, idle_curve(folder, family.idle_card))
        return fit, Origin(
            "Measured", f"an {family.idle_card}, by {ENERGAIZER}. Its clock is this curve's knee."
        )
    a100 = idle_curve(folder, "A100")
    stretch = family.top_clocks_mhz[0] / a100[-1].sm_mhz
    curve = tuple(replace(point, sm_mhz=round(point.sm_mhz * stretch)) for point in a100)
    return fit_class(WorkClass.IDLE, curve), Origin(
        "Assumed", "the A100's curve, stretched to this top clock."
    )


def format_family(folder: Path, family: Family) -> str:
    classes = fit_sweep(row for part in family.parts for row in read_part(folder, part)).classes
    origins = {each: Origin("Measured", mean_of(fit)) for each, fit in classes.items()}
    if family.assumed_memory:
        classes[WorkClass.MEMORY] = fit_class(WorkClass.MEMORY, family.assumed_memory)
        origins[WorkClass.MEMORY] = Origin("Assumed", "like the V100's and A100's. We found no such sweep.")
    classes[WorkClass.COMMUNICATION] = classes[WorkClass.MEMORY]
    origins[WorkClass.COMMUNICATION] = Origin(
        "Assumed", "the same as memory. We found no sweep of transfers."
    )
    classes[WorkClass.IDLE], origins[WorkClass.IDLE] = fit_idle(folder, family)
    paragraphs = [
        family.title,
        "Measured by others: " + "; ".join(f"{part.card} by {part.authors}" for part in family.parts) + ".",
        family.caveat,
        "Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling "
        "them to a card whose top clock lies outside top_clocks_mhz is an assumption too.",
        "profiles/regenerate.py writes this file. To change a number, add a profile of your own.",
    ]
    return format_profile(paragraphs, family.match, classes, origins, family.top_clocks_mhz)


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewrite the family profiles from published sweeps.")
    parser.add_argument("sweeps", type=Path, help="the folder of sweeps that docs/profiles.md lists")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent, help="where to write them")
    arguments = parser.parse_args()
    try:
        texts = {name: format_family(arguments.sweeps, family) for name, family in FAMILIES.items()}
        for name, text in texts.items():
            (arguments.output / f"{name}.yaml").write_text(text, encoding="utf-8")
    except (DvfsdError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
