"""The savings benchmark itself: its curves, its scoring and its command line."""

import subprocess
import sys
from pathlib import Path

import pytest

from dvfsd.sim.jobs import Step
from testbed.figures import misses
from testbed.harness import best_saving, held, steady
from testbed.scenarios.steady import score, summary
from testbed.sweeps import HEADLINE_SOURCES, load_suites, with_gpm
from tests.support.sim import Bench

SOURCE = HEADLINE_SOURCES[0]
# Invented. The DRAM counter of `flat` falls although its time does not, as a real counter may.
SWEEP = f"""source,card,workload,sm_mhz,mem_mhz,time_s,power_w,dram_util,sm_util,fp_util,tensor_util
{SOURCE},V100,app/flat,1380,877,2,200,0.6,0.9,,
{SOURCE},V100,app/flat,1080,877,2,150,0.54,0.9,,
{SOURCE},V100,app/flat,780,877,4,100,0.3,0.9,,
{SOURCE},V100,app/flat,1380,405,9,90,0.9,0.9,,
other,A40,bare,1500,,1,200,,,,
other,A40,bare,1200,,1.25,140,,,,
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sweep.csv").write_text(SWEEP)
    return tmp_path


def sample_of(program, cap_mhz):
    bench = Bench(with_gpm(program.spec, True))
    bench.cap(cap_mhz)
    bench.node.start([Step(program)])
    bench.read(after_s=1)
    return bench.read(after_s=100)


def test_counters_come_from_the_sweep_and_not_from_true_speed(folder):
    flat, bare = (suite.programs[0] for suite in load_suites(folder))
    gpm = sample_of(flat, 1230).gpm
    assert flat.at(flat.spec, 1230).speed == 1
    assert (gpm.dram_pct, gpm.fp32_pct) == (pytest.approx(57, rel=0.005), None)
    assert sample_of(bare, 1500).util_mem_pct is None
    assert (flat.spec.clocks_mhz[0], flat.spec.clocks_mhz[-1]) == (780, 1380)


def test_a_job_that_overruns_is_counted_and_credited_with_no_more_than_its_best(folder):
    bare = load_suites(folder)[1].programs[0]
    greedy = score("bare", bare.spec, bare, held([bare.spec], steady(bare), [1200]), 0.05)
    assert (greedy.saving, greedy.slowdown) == pytest.approx((1 - 140 * 1.25 / 200, 0.25))
    assert (
        greedy.credited == best_saving([bare.spec], steady(bare), 0.05) == pytest.approx(1 - 188 / 0.96 / 200)
    )
    assert [miss.partition(":")[0] for miss in misses([summary([greedy], 0.05, True)])] == [
        "Over budget by 1 point",
        "Worst slowdown",
    ]


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.savings", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_the_command_prints_each_figure_with_its_target_and_source(folder):
    done = benchmark(folder, "--sections", "v100", "cards", "--budgets", "5%", "--per-job")
    assert done.stderr == ""
    for text in (
        "measured curves",
        "≥ 85.0%",
        "| hkbu-dcgm/flat |",
        "| A40 (other) | 5% | none in the sweep |",
    ):
        assert text in done.stdout
    assert done.returncode == ("MISS" in done.stdout)


def test_a_section_with_no_target_does_not_pass_as_met(folder):
    done = benchmark(folder, "--sections", "cards", "--budgets", "5%")
    assert done.returncode == 1
    assert done.stdout.endswith("no figure there has a target: cards.\n")
    assert misses([{"Saving": "5.0%"}]) == misses([]) == ["no figure has a target"]


def test_a_folder_without_sweeps_gets_one_clear_message(tmp_path):
    done = benchmark(tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"{tmp_path} holds no sweeps.")


def test_a_choice_of_no_programs_is_an_error_and_not_a_pass(folder):
    done = benchmark(folder, "--sections", "v100", "--programs", "flta")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--programs" in done.stderr
