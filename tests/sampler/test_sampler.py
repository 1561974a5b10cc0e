import math

import pytest
from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Counter, Gpm, Link, Setting, Traffic
from dvfsd.sampler.sampler import SLOW_POLL_S
from tests.support.scripted import COARSE, FINE, GEMM, IDLE, STREAM, TRANSFER, Script, work

CAP = Setting(cap_mhz=1000)


def job_ids(observation):
    return observation.jobs and [job.id for job in observation.jobs]


def test_costly_counters_are_read_seldom():
    script = Script()
    script.run(lambda t_s: replace(GEMM, energy_j=690 * t_s), 100)
    assert script.reads[Counter.UTILIZATION] == 500
    assert script.reads[Counter.GPM] == 100
    assert script.reads[Counter.ENERGY] == 10
    assert script.reads[Counter.PCIE] <= 2
    assert script.reads[Counter.MEDIA] <= 1


def test_steady_work_that_is_only_observed_is_read_less_often_than_work_that_changes():
    steady, changing = Script(poll_s=SLOW_POLL_S), Script(poll_s=SLOW_POLL_S)
    steady.run(GEMM, 100)
    changing.run(lambda t_s: GEMM if t_s % 4 < 2 else STREAM, 100)
    assert steady.reads[Counter.GPM] < 45
    assert changing.reads[Counter.GPM] > 95


def test_slow_counters_repeat_between_readings():
    for each in Script(COARSE).run(TRANSFER):
        assert (each.temp_c, each.power_limit_w, each.links[Link.PCIE]) == (50, 700, TRANSFER.pcie)


def test_pcie_is_read_when_gpm_fails():
    assert Script().run(replace(TRANSFER, gpm=None))[-1].work_class is WorkClass.COMMUNICATION


@pytest.mark.parametrize("before_s", [2.2, 2.4, 2.6, 2.8, 3.0])
@pytest.mark.parametrize("late_s", [0.0, 0.15])
def test_no_window_of_work_spans_a_change_and_little_time_is_lost(before_s, late_s):
    script = Script()
    script.run(STREAM, before_s)
    changed_s = script.now_s + late_s
    capped = script.run(replace(STREAM, sm_mhz=1000), 3, CAP, changed_s if late_s else None)
    assert [each.settled for each in capped] == [each.end_s - changed_s >= 0.5 for each in capped]
    windows = [each for each in capped if each.work]
    assert 1.1 <= windows[0].end_s - changed_s < 1.3
    assert [each.work.amounts.arithmetic for each in windows] == pytest.approx([0.025] * len(windows))


@pytest.mark.parametrize("delay_s", [0.0, 0.3, 0.5])
@pytest.mark.parametrize("lifted", [False, True], ids=["capped", "lifted"])
def test_no_window_begins_before_the_reported_clock_has_followed_the_cap(delay_s, lifted):
    slow, fast = (replace(STREAM, sm_mhz=CAP.cap_mhz), CAP), (STREAM, Setting())
    (old, old_setting), (new, new_setting) = (slow, fast) if lifted else (fast, slow)
    script = Script(FINE)
    script.run(old, 3, old_setting)
    followed_s = script.now_s + delay_s
    seen = script.run(lambda _t_s: old if script.now_s <= followed_s else new, 3, new_setting)
    windows = [each for each in seen if each.work]
    assert followed_s <= windows[0].end_s - windows[0].work.seconds <= followed_s + 0.41
    assert {mhz for each in windows for mhz in each.work.clocks_mhz} == {new.sm_mhz}


@pytest.mark.parametrize(("card", "settled_s"), [(FINE, 1.2), (COARSE, 0.5)])
def test_a_one_second_mean_of_power_takes_longer_to_settle(card, settled_s):
    script, sample = Script(card), replace(GEMM, power_instant_w=None)
    script.run(sample)
    changed_s = script.now_s
    first = next(each for each in script.run(replace(sample, sm_mhz=CAP.cap_mhz), 3, CAP) if each.settled)
    assert settled_s - 0.01 <= first.end_s - changed_s <= settled_s + 0.21
    assert first.mean_power_w == (690 if card is FINE else None)


@pytest.mark.parametrize(("name", "mean_w"), [("NVIDIA A100-SXM4-80GB", None), ("NVIDIA RTX A1000", 690)])
def test_an_a100s_power_is_no_mean_unlike_the_rest_of_ampere(name, mean_w):
    script = Script(replace(FINE, name=name, architecture="ampere"))
    assert script.run(GEMM)[-1].mean_power_w == mean_w


def test_the_power_limit_is_read_at_once_after_a_change():
    script = Script()
    script.run(GEMM, 0.4)
    assert script.run(replace(GEMM, power_limit_w=400), 0.2, Setting(None, 400))[0].power_limit_w == 400


@pytest.mark.parametrize(("instant_w", "expected_w"), [(940, 940), (4e6, 690), (0, 690), (None, 690)])
def test_a_spike_above_the_limit_is_real_and_nonsense_gives_way_to_the_mean(instant_w, expected_w):
    assert Script().run(replace(GEMM, power_instant_w=instant_w))[-1].power_w == expected_w


def test_impossible_values_are_absent():
    flood = Traffic(4e12, -1)
    gpm = Gpm(graphics_pct=100, dram_pct=math.nan, fp32_pct=1e9, links={Link.PCIE: flood})
    sample = replace(GEMM, util_gpu_pct=4e9, util_mem_pct=-1, sm_mhz=65535, temp_c=511, gpm=gpm)
    for each in Script().run(replace(sample, pcie=flood, nvlink=flood)):
        assert (each.busy_share, each.util_mem_pct, each.sm_mhz, each.temp_c) == (None,) * 4
        assert (each.work, each.links) == (None, {})
        assert "outside 0 to 100" in each.doubt


def test_fine_counters_stuck_at_zero_raise_doubt_until_they_recover():
    script = Script()
    stuck = script.run(replace(work(watts=400), gpm=IDLE.gpm))[6:]
    assert {each.doubt for each in stuck} == {"the fine counters read zero on a busy GPU"}
    assert {(each.work.busy_s > 0.99, each.work.amounts.opaque > 0.99) for each in stuck if each.work} == {
        (True, True)
    }
    assert stuck[-1].work_class is WorkClass.COMPUTE
    assert not script.run(GEMM, 1)[-1].doubt


@pytest.mark.parametrize(
    ("card", "sample"),
    [
        (FINE, replace(STREAM, gpm=replace(STREAM.gpm, dram_pct=0))),
        (FINE, replace(work(watts=240, pipe=25), util_gpu_pct=0)),
        (COARSE, replace(GEMM, util_gpu_pct=0)),
    ],
    ids=["memory counter stuck", "utilization against GPM", "utilization against power"],
)
def test_other_contradictions_raise_doubt(card, sample):
    assert Script(card).run(sample)[-1].doubt


def test_a_copy_engine_alone_is_no_contradiction():
    assert not any(each.doubt for each in Script().run(TRANSFER))


def test_a_new_job_is_seen_with_its_first_work_or_within_a_second():
    script = Script()
    assert script.run(replace(IDLE, pids=()), 0.4)[-1].jobs == ()
    assert job_ids(script.run(GEMM, 0.2)[0]) == ["job-1"]
    assert job_ids(script.run(replace(GEMM, pids=(300, 201, 200)), 0.8)[-1]) == ["job-2", "job-3"]


@pytest.mark.parametrize(
    "pids", [None, (), (0, 2**32 - 1), (5,)], ids=["failed", "hidden", "impossible", "gone"]
)
def test_a_process_list_that_tells_nothing_is_not_an_empty_one(pids):
    last = Script().run(replace(GEMM, pids=pids))[-1]
    assert (last.jobs, last.work_class) == (None, WorkClass.COMPUTE)


@pytest.mark.parametrize(
    ("reasons", "names"),
    [
        (None, None),
        (0x3, set()),
        (0x24, {"power", "thermal"}),
        (0x90, {"hardware", "sync_boost"}),
        (0x600, {"board"}),
    ],
)
def test_throttles_are_named(reasons, names):
    assert Script().run(replace(GEMM, event_reasons=reasons), 0.2)[0].throttles == names
