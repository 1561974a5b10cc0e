"""Rewrite the family profiles from published sweeps: python profiles/regenerate.py SWEEPS_FOLDER

Every measured number in them comes from here, through the fit that `dvfsd calibrate` uses, and every
assumption is spelt out here. generic.yaml holds no measurement, and is edited by hand.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.fit.cleaning import clean_curve
from dvfsd.calibrate.fit.curves import ClassFit, Curve, fit_class, fit_sweep
from dvfsd.calibrate.fit.profile_text import Origin, format_profile, mean_of
from dvfsd.calibrate.sweep.rows import MAX_MHZ, SweepRow, read_sweep
from dvfsd.config.curves import point_at
from dvfsd.config.records import WorkClass
from dvfsd.config.schema import Match

CURVE_STEP_SHARE = 0.06  # Of the top clock: about a dozen lines a curve, and interpolation does the rest.

DCGM = "Qiang Wang et al. (github.com/blackjack2015/NV-DVFS-Benchmark)"
NVPROF = "Wang and Chu (github.com/HKBU-HPML: NV-DVFS-Benchmark and GPU-DVFS-Job-Schedule)"
GEEPAFS = "Yijia Zhang et al. (github.com/zyjopensource/GPU-DVFS-Dataset)"
ALI = "Ghazanfar Ali et al. (github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models)"
PERSEUS = "Jae-Won Chung et al. (github.com/ml-energy/zeus)"
UCL = "Mosè Giordano (github.com/giordano/gpu-power-frequency-benchmarks)"
FAU = "Ayesha Afzal et al. (github.com/AyeshaAfzal91/GPU-Energy-Sweetspot)"
ENERGAIZER = "Kyungmi Lee et al. (the EnergAIzer artifact)"
CREWS = "Nick Crews (github.com/nrcrews: tokens-per-watt and spec-joules)"
BEAM = "Hyunjae Lee et al. (github.com/jlee335/BEAM-artifact)"
OVERLAP = "Evansika959 (github.com/Evansika959/aiconfigurator_overlap_exp)"
CLUB_3090 = "noonghunna (github.com/noonghunna/club-3090)"

IDLE_FILES = {"A100": "idle-watts-by-mhz-a100-pcie.json", "H100": "idle-watts-by-mhz-h100.json"}


class Part(Struct, frozen=True):
    """Some rows of one published sweep."""

    file: str
    card: str
    authors: str
    workloads: Sequence[str] = ("*",)
    declared: str = ""  # A class prefix, where the run time alone would mislead.
    clocks_mhz: range = range(MAX_MHZ)
    time_column: str = "time_s"


class Family(Struct, frozen=True):
    title: str
    match: Sequence[Match]
    top_clocks_mhz: Sequence[int]
    parts: Sequence[Part]
    caveat: str
    idle_card: str = ""  # Whose idle power was measured, if any card's of the family.
    borrowed_from: str = ""  # The cards that `parts` measured, where they are not of this family.


# NCCL's all-reduce on four A100s. The runs with a single block are left out, as few jobs have so few.
ALL_REDUCE = Part("a100-nccl-train.csv", "A100 SXM 40GB", OVERLAP, ["allreduce/32cta/*"], "communication/")

# The H100 SXM was swept by its power limit, and the clocks that resulted are unreliable below this one.
H100_SXM_CLOCKS_MHZ = range(1000, MAX_MHZ)
HOPPER_PARTS = [
    Part("fau-h200-spot.csv", "H200", FAU, declared="compute/"),
    Part("h100-sxm-vllm-powercap.csv", "H100 SXM", CREWS, ["*/prefill/*"], "compute/", H100_SXM_CLOCKS_MHZ),
    # The time between tokens is steadier than the throughput.
    Part(
        "h100-sxm-vllm-powercap.csv",
        "H100 SXM",
        CREWS,
        ["*/decode/*"],
        "memory/",
        H100_SXM_CLOCKS_MHZ,
        "itl_s",
    ),
    # The PCIe card's slower memory hides more of a cap, so it only carries the curve below the SXM's range.
    Part(
        "h100-pcie-vllm-decode.csv",
        "H100 PCIe",
        CREWS,
        ["*/decode/b1", "*/decode/b32"],
        "memory/",
        range(1400),
    ),
]
BLACKWELL_RTX_PARTS = [
    Part("ucl-giordano.csv", "RTX PRO 6000", UCL),
    Part("club3090-rtx5090.csv", "RTX 5090", CLUB_3090, clocks_mhz=range(1000, MAX_MHZ)),
]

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
            Part("a100-vllm-steps.csv", "A100 SXM 80GB", BEAM, ["*/b1/ctx2048", "*/b32/ctx2048"], "memory/"),
            ALL_REDUCE,
        ],
        "Only A100s were used. Ali's SPEC ACCEL runs are left out, as their times include the host's set-up.",
        idle_card="A100",
    ),
    "ada": Family(
        "Ada: L40S, L4, RTX 6000 Ada, RTX 4090.",
        [Match(architecture="ada")],
        [2430, 3105],
        BLACKWELL_RTX_PARTS,
        "We found no sweep of any Ada card. The Blackwell RTX cards stand in, as they too have GDDR memory "
        "and run at similar clocks. `dvfsd calibrate` will do better.",
        borrowed_from="the Blackwell RTX cards",
    ),
    "hopper": Family(
        "Hopper: H100, H200, GH200.",
        [Match(architecture="hopper")],
        [1755, 1980],
        HOPPER_PARTS,
        "The memory curve is vLLM's decode. The compute curve is its prefill and 12 points from an H200, "
        "and three of those four workloads end at their power limit. We found no sweep of training.",
        idle_card="H100",
    ),
    "blackwell": Family(
        "Blackwell data-centre cards: B200, GB200.",
        [Match(architecture="blackwell")],
        [1965, 1980],
        HOPPER_PARTS,
        "We found no sweep of these cards. Hopper stands in, as it too has HBM and about the same top clock. "
        "`dvfsd calibrate` will do better.",
        idle_card="H100",
        borrowed_from="Hopper",
    ),
    "blackwell-rtx": Family(
        "Blackwell RTX cards: RTX PRO 6000, RTX 5090.",
        [Match(architecture="blackwell", name="*RTX*")],
        [2430, 3090],
        BLACKWELL_RTX_PARTS,
        "There is one run at each clock, and only the RTX 5090's one workload goes above 2430 MHz.",
    ),
}


def read_part(folder: Path, part: Part) -> list[SweepRow]:
    return [
        replace(row, workload=part.declared + row.workload)
        for row in read_sweep(folder / part.file, part.time_column)
        if row.card == part.card
        and row.sm_mhz in part.clocks_mhz
        and any(fnmatchcase(row.workload, pattern) for pattern in part.workloads)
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
            "Assumed" if family.borrowed_from else "Measured",
            f"an {family.idle_card}, by {ENERGAIZER}. Its clock is this curve's knee.",
        )
    a100 = idle_curve(folder, "A100")
    clock_ratio = family.top_clocks_mhz[0] / a100[-1].sm_mhz
    curve = tuple(replace(point, sm_mhz=round(point.sm_mhz * clock_ratio)) for point in a100)
    return fit_class(WorkClass.IDLE, curve), Origin(
        "Assumed", "the A100's curve, stretched to this top clock."
    )


def fit_communication(folder: Path, family: Family, memory: ClassFit) -> tuple[ClassFit, Origin]:
    """The class also holds copies to and from the host, which a cap hardly slows, so its floor stays low."""
    all_reduce = fit_sweep(read_part(folder, ALL_REDUCE)).classes[WorkClass.COMMUNICATION]
    if ALL_REDUCE in family.parts:
        curve, origin = all_reduce.curve, Origin("Measured", f"NCCL's all-reduce, {mean_of(all_reduce)}")
    else:
        scale = all_reduce.curve[-1].sm_mhz / memory.curve[-1].sm_mhz
        curve = tuple(
            replace(
                point, relative_time=point_at(all_reduce.curve, round(point.sm_mhz * scale)).relative_time
            )
            for point in memory.curve
        )
        origin = Origin(
            "Assumed",
            "memory's power, with the time of NCCL's all-reduce at the same share of an A100's top clock, "
            f"by {OVERLAP}.",
        )
    fit = fit_class(WorkClass.COMMUNICATION, curve)
    return replace(fit, min_mhz=min(fit.min_mhz, memory.min_mhz)), origin


def with_floor(fit: ClassFit, top_mhz: int) -> ClassFit:
    """No floor is below half of the top clock, where the few sweeps that go there show almost flat energy."""
    return replace(fit, min_mhz=max(fit.min_mhz, math.ceil(top_mhz / 2)))


def format_family(folder: Path, family: Family) -> str:
    classes = fit_sweep(row for part in family.parts for row in read_part(folder, part)).classes
    origins = {
        each: Origin("Assumed", f"the same as on {family.borrowed_from}.")
        if family.borrowed_from
        else Origin("Measured", mean_of(fit))
        for each, fit in classes.items()
    }
    classes[WorkClass.COMMUNICATION], origins[WorkClass.COMMUNICATION] = fit_communication(
        folder, family, classes[WorkClass.MEMORY]
    )
    classes[WorkClass.IDLE], origins[WorkClass.IDLE] = fit_idle(folder, family)
    classes = {each: with_floor(fit, max(family.top_clocks_mhz)) for each, fit in classes.items()}
    credits = dict.fromkeys(f"{part.card} by {part.authors}" for part in family.parts)
    paragraphs = [
        family.title,
        f"Measured by others: {'; '.join(credits)}.",
        family.caveat,
        "Each curve says whether it is measured or assumed, and its class's clocks are read from it. Scaling "
        "them to a card whose top clock lies outside top_clocks_mhz is an assumption too.",
        "profiles/regenerate.py writes this file. To change a number, add a profile of your own.",
    ]
    return format_profile(paragraphs, family.match, classes, origins, family.top_clocks_mhz, thinned)


def thinned(fit: ClassFit) -> Curve:
    """A shipped curve pools many sweeps, and so has a point at nearly every clock."""
    step_mhz = CURVE_STEP_SHARE * fit.curve[-1].sm_mhz
    kept = {fit.curve[0].sm_mhz, fit.min_mhz, fit.curve[-1].sm_mhz}
    for point in fit.curve:
        if all(abs(point.sm_mhz - mhz) >= step_mhz for mhz in kept):
            kept.add(point.sm_mhz)
    return tuple(point_at(fit.curve, mhz) for mhz in sorted(kept))


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewrite the family profiles from published sweeps.")
    parser.add_argument(
        "sweeps", type=Path, help="the folder of sweeps that docs/reference/profiles.md lists"
    )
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
