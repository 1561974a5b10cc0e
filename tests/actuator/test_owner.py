import pytest
from msgspec.structs import replace

from dvfsd.actuator.owner import BACK_OFF_S, Lock, Owner, watch
from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Card, Setting
from dvfsd.sampler.records import Observation

H100 = Card("GPU-0", 0, "H100", max_sm_mhz=1980, default_sm_mhz=1980)
V100 = Card("GPU-0", 0, "V100", max_sm_mhz=1530, default_sm_mhz=1312)
A100 = Card("GPU-0", 0, "A100", max_sm_mhz=1410, default_sm_mhz=1095, boost_sm_mhz=1410)
RTX_2080_TI = Card("GPU-0", 0, "RTX 2080 Ti", max_sm_mhz=2100)
BUSY = Observation(
    "GPU-0", 0, 0, Setting(), WorkClass.COMPUTE, busy_share=1.0, throttles=frozenset(), power_limit_w=700
)


class Watcher:
    def __init__(self, card):
        self.card, self.owner, self.now_s = card, Owner(), 0.0

    def see(self, sm_mhz, cap_mhz=None, for_s=10.0, **fields):
        for _ in range(round(for_s / 0.2)):
            start_s, self.now_s = self.now_s, self.now_s + 0.2
            seen = replace(BUSY, start_s=start_s, end_s=self.now_s, sm_mhz=sm_mhz, setting=Setting(cap_mhz))
            self.owner = watch(self.owner, self.card, replace(seen, **fields))
        return self.owner


@pytest.mark.parametrize(
    ("card", "sm_mhz", "cap_mhz", "fields"),
    [
        (RTX_2080_TI, 1350, None, {}),
        (RTX_2080_TI, 1710, 1905, {}),
        (V100, 1312, None, {}),
        (V100, 1312, 1400, {}),
        (H100, 1005, 1005, {}),
        (H100, 1320, None, {"throttles": frozenset({"power"})}),
        (H100, 900, 1500, {"throttles": frozenset({"thermal"})}),
        (H100, 1635, None, {"power_w": 690}),
        (H100, 1320, None, {"throttles": None}),
        (H100, 1980, 1005, {"settled": False}),
        (H100, 345, None, {"busy_share": 0.0, "jobs": ()}),
        (RTX_2080_TI, 300, None, {"busy_share": 0.0}),
        (H100, None, 1005, {}),
        (A100, 1095, None, {"busy_share": 0.0}),
        (A100, 1200, 1200, {}),
    ],
)
def test_what_a_card_does_by_itself_raises_no_alarm(card, sm_mhz, cap_mhz, fields):
    owner = Watcher(card).see(sm_mhz, cap_mhz, **fields)
    assert not owner.problem
    assert not owner.suspect


def test_brief_dips_raise_no_alarm():
    watcher = Watcher(H100)
    for _ in range(10):
        assert not watcher.see(1700, for_s=2).problem
        watcher.see(1980, for_s=0.2)


def test_a_lock_that_was_there_first_is_suspected_at_once_and_reported_until_it_goes():
    watcher = Watcher(H100)
    assert watcher.see(1200, for_s=0.2).suspect
    assert "1200 MHz" in watcher.see(1200).problem
    assert watcher.see(1200, for_s=2 * BACK_OFF_S).problem
    assert not watcher.see(1980, for_s=6).problem


@pytest.mark.parametrize("default_mhz", [1095, None])
@pytest.mark.parametrize("lock_mhz", [1095, 1275])
def test_a_lock_at_or_above_the_default_clock_is_found_whatever_the_driver_gives(default_mhz, lock_mhz):
    assert Watcher(replace(A100, default_sm_mhz=default_mhz)).see(lock_mhz).problem


def test_a_card_that_states_no_boost_clock_is_held_to_what_it_has_shown():
    watcher = Watcher(RTX_2080_TI)
    watcher.see(1950)
    watcher.see(3000, for_s=0.2)
    assert not watcher.see(1740).suspect
    assert "1400 MHz" in watcher.see(1400).problem


def test_a_slow_idle_context_is_suspected_but_not_reported():
    owner = Watcher(H100).see(1200, busy_share=0.0)
    assert owner.suspect
    assert not owner.problem


def test_the_report_ends_with_the_job():
    watcher = Watcher(H100)
    assert watcher.see(1200).problem
    assert not watcher.see(345, busy_share=0.0, jobs=()).problem


def test_a_cap_that_was_reset_is_tried_again_after_a_pause():
    watcher = Watcher(H100)
    watcher.see(1005, 1005)
    owner = watcher.see(1980, 1005, for_s=6)
    assert owner.problem
    assert owner.lock is Lock.OURS
    assert watcher.see(1980, for_s=BACK_OFF_S / 2).problem
    assert not watcher.see(1980, for_s=BACK_OFF_S).problem


def test_a_higher_lock_has_replaced_ours():
    watcher = Watcher(H100)
    watcher.see(1980)
    watcher.see(1005, 1005)
    assert watcher.see(1500, 1005).lock is Lock.THEIRS


def test_a_stuck_reading_does_not_make_us_abandon_our_lock():
    watcher = Watcher(H100)
    watcher.see(1500, 1500)
    owner = watcher.see(1500, 1005)
    assert owner.problem
    assert owner.lock is Lock.OURS


@pytest.mark.parametrize("afterwards_mhz", [1005, 1980])
def test_a_lower_clock_may_hide_our_lock_until_it_lifts(afterwards_mhz):
    watcher = Watcher(H100)
    watcher.see(1005, 1005)
    assert watcher.see(600, 1005, for_s=6).lock is Lock.UNSURE
    assert watcher.see(600, for_s=2 * BACK_OFF_S).lock is Lock.UNSURE
    assert watcher.see(afterwards_mhz, for_s=6).lock is Lock.OURS
