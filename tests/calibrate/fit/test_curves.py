"""The fit, on sweeps made from a formula whose least energy is known."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.calibrate.fit.curves import fit_sweep, saving
from dvfsd.calibrate.sweep.rows import SweepRow, format_sweep, read_sweep
from dvfsd.config.curves import point_at
from dvfsd.config.records import WorkClass

TOP_MHZ, KNEE_MHZ = 1500, 990
CLOCKS_MHZ = range(600, TOP_MHZ + 1, 30)
CLOCK_BOUND = {WorkClass.COMPUTE: 1.0, WorkClass.MEMORY: 0.1}


def run(mhz, clock_bound, workload="job"):
    time_s = 1 - clock_bound + clock_bound * TOP_MHZ / mhz
    power_w = (60 + 120 * mhz / TOP_MHZ) * max(mhz / KNEE_MHZ, 1) ** 1.3
    return SweepRow(source="", card="X", workload=workload, sm_mhz=mhz, time_s=time_s, power_w=power_w)


def sweep(clock_bound, workload="job", clocks_mhz=CLOCKS_MHZ):
    return [run(mhz, clock_bound, workload) for mhz in clocks_mhz]


def saving_missed(mhz, clock_bound):
    energy = {each: run(each, clock_bound).time_s * run(each, clock_bound).power_w for each in CLOCKS_MHZ}
    return (energy[mhz] - min(energy.values())) / energy[TOP_MHZ]


def test_classes_come_from_how_time_follows_the_clock():
    host_bound = [replace(row, dram_util=0.02) for row in sweep(0.0, "waits")]
    fit = fit_sweep([*sweep(1.0, "a"), *sweep(0.1, "b"), *sweep(0.4, "c"), *host_bound])
    counts = {work_class.value: fitted.workloads for work_class, fitted in fit.classes.items()}
    assert counts == {"compute": 1, "memory": 1, "unknown": 3}
    assert fit.classes[WorkClass.COMPUTE].min_mhz == KNEE_MHZ
    assert fit.classes[WorkClass.COMPUTE].fixed_mhz == pytest.approx(TOP_MHZ / 1.05, abs=3)
    assert fit.classes[WorkClass.UNKNOWN].fixed_mhz is None


def test_a_name_declares_the_class():
    assert list(fit_sweep(sweep(0.0, "Communication/copy")).classes) == [WorkClass.COMMUNICATION]


def test_idle_is_capped_at_the_knee_and_not_at_the_lowest_power():
    rows = [
        replace(row, power_w=70 + row.sm_mhz / 500 + max(row.sm_mhz - KNEE_MHZ, 0) / 10)
        for row in sweep(0.0, "idle/context")
    ]
    assert fit_sweep(rows).classes[WorkClass.IDLE].min_mhz == KNEE_MHZ


@pytest.mark.parametrize("work_class", CLOCK_BOUND)
def test_gaps_noise_and_wild_runs_cost_little(work_class):
    missed = []
    for seed in range(20):
        dice, rows = random.Random(seed), []
        for workload in "abc":
            kept = dice.sample(sweep(CLOCK_BOUND[work_class], workload), 22)
            kept[0] = replace(kept[0], power_w=kept[0].power_w / 3)
            kept[1] = replace(kept[1], time_s=kept[1].time_s * 10)
            rows += [
                replace(r, power_w=r.power_w * dice.gauss(1, 0.02), time_s=r.time_s * dice.gauss(1, 0.01))
                for r in kept
            ]
        missed.append(saving_missed(fit_sweep(rows).classes[work_class].min_mhz, CLOCK_BOUND[work_class]))
    assert max(missed) < 0.025
    assert sum(missed) / len(missed) < 0.01


def test_workloads_with_different_ranges_join_without_a_step():
    rows = sweep(1.0, "low", CLOCKS_MHZ[:20]) + sweep(1.0, "high", CLOCKS_MHZ[10:])
    lowest = fit_sweep(rows).classes[WorkClass.COMPUTE].curve[0]
    assert lowest.relative_time == pytest.approx(TOP_MHZ / 600, rel=0.005)


def test_requests_above_a_power_limit_are_not_taken_for_free_slowdown():
    rows = [replace(run(min(mhz, 1200), 1.0), sm_mhz=mhz) for mhz in CLOCKS_MHZ]
    curve = fit_sweep(rows).classes[WorkClass.COMPUTE].curve
    assert curve[-1].sm_mhz == 1200
    assert point_at(curve, 1080).relative_time == pytest.approx(1200 / 1080, rel=0.005)


def test_workloads_that_stop_at_their_own_top_clocks_pool_to_no_more_than_the_best_of_them():
    def held_at(top_mhz):
        """Power climbs steeply over the last 240 MHz before the limit holds the clock."""
        return [
            replace(row, power_w=row.sm_mhz / 5 * (1 + max(row.sm_mhz - top_mhz + 240, 0) / 1000))
            for row in sweep(1.0, f"held at {top_mhz}", range(600, top_mhz + 1, 30))
        ]

    def most_saved(rows):
        return max(map(saving, fit_sweep(rows).classes[WorkClass.COMPUTE].curve))

    workloads = [held_at(top_mhz) for top_mhz in (1020, 1260, 1500)]
    pooled = most_saved(row for rows in workloads for row in rows)
    assert pooled == pytest.approx(max(map(most_saved, workloads)))


def test_a_card_that_saves_nothing_is_left_at_full_speed():
    fitted = fit_sweep(replace(row, power_w=200) for row in sweep(1.0)).classes[WorkClass.COMPUTE]
    assert (fitted.min_mhz, fitted.fixed_mhz) == (TOP_MHZ, None)


def test_other_memory_clocks_and_thin_workloads_are_left_out():
    stock = [replace(row, mem_mhz=877) for row in sweep(1.0)]
    slow = [replace(row, mem_mhz=405, power_w=row.power_w * 0.95) for row in stock[:5]]
    fit = fit_sweep([*stock, *slow, *sweep(0.1, "thin", [900, 1500])])
    assert fit.classes == fit_sweep(stock).classes
    assert fit.skipped == ("thin",)


def test_a_sweep_survives_a_spreadsheet(tmp_path: Path):
    row = SweepRow(
        source="s", card="=X", workload="a b", sm_mhz=900, time_s=0.25, power_w=80.5, dram_util=0.5
    )
    text, path = format_sweep([row]), tmp_path / "sweep.csv"
    assert ",'=X," in text
    saved = "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    path.write_text(saved + "s;X;failed;915;;0;80\r\ns;X;gap;930;;0,2;\r\n")
    assert read_sweep(path) == [row]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sm_mhz,time_s\n900,1", "no header names power_w"),
        ("sm_mhz,time_s,power_w\n900,,80", "no row with all of"),
        ("sm_mhz,time_s,power_w\n1.2,1,80", "row 2, column sm_mhz: 1.2 is not a clock in MHz"),
        ("sm_mhz,time_s,power_w\n900,1e300,80", "row 2, column time_s: .* out of range"),
    ],
)
def test_a_bad_sweep_is_named(tmp_path, text, message):
    (tmp_path / "sweep.csv").write_text(text)
    with pytest.raises(InputError, match=rf"sweep\.csv.*{message}"):
        read_sweep(tmp_path / "sweep.csv")
