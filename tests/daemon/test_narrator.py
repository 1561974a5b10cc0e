import logging

import pytest
from msgspec.structs import replace

from dvfsd.config.records import Server
from dvfsd.daemon.narrator import BURST, BURST_S, Narrator
from dvfsd.engine.snapshot import GpuSnapshot, Health, ServerSnapshot, Snapshot
from dvfsd.gpu.records import Setting
from dvfsd.ledger.records import HistoryLosses, Totals
from dvfsd.policy.records import Decision
from tests.support.ledger import terms

WELL = GpuSnapshot(terms(), up=True)
LOST = GpuSnapshot(terms(), up=False, problem="it fell off the bus")


@pytest.fixture
def review(caplog):
    """Gives the lines that a snapshot adds to the log."""
    caplog.set_level(logging.INFO)
    narrator = Narrator()

    def review(now_s, gpu=WELL, servers=(), **health):
        caplog.clear()
        narrator.review(Snapshot(0.0, (gpu,), health=Health(**health), servers=servers), now_s)
        return caplog.messages

    assert "Tesla V100" in review(0)[0]
    return review


def test_a_state_is_told_once_and_so_is_its_end(review):
    assert review(1, driver_problem="no driver.") == ["no driver. Waiting for the driver."]
    assert review(2, driver_problem="no driver.") == []
    assert review(3) == ["the NVIDIA driver is open"]
    assert review(4) == []


def test_losses_and_gaps_are_told_when_they_grow(review):
    losses = HistoryLosses(lost_j=500, merged_entries=7)
    lost, merged, gap = review(1, replace(WELL, totals=Totals(gap_s=40.2)), history_losses=losses)
    assert ("500 J" in lost, "7 entries" in merged, "no readings for 40 s" in gap) == (True,) * 3
    assert review(2, replace(WELL, totals=Totals(gap_s=40.2)), history_losses=losses) == []


def test_a_server_that_has_gone_is_forgotten_though_another_gets_its_address(review):
    unread = ServerSnapshot(Server("http://10.0.0.7:8000/metrics", {}), up=False, problem="it refuses.")
    [line] = review(1, servers=(unread,))
    assert review(2, servers=(unread,)) == review(3) == []
    assert review(4, servers=(unread,)) == [line]


def test_a_new_clock_for_the_same_cause_is_not_told(review):
    def capped(mhz, cause):
        return replace(WELL, decision=Decision(Setting(mhz), f"Capped at {mhz}.", cause=cause))

    assert review(1, capped(1200, "measured")) == ["GPU 0: Capped at 1200."]
    assert review(2, capped(1100, "measured")) == []
    assert review(3, capped(900, "idle")) == ["GPU 0: Capped at 900."]


def test_a_card_that_flaps_gets_few_lines_and_its_last_state_is_told_in_the_end(review):
    lines = [line for second in range(1, 102) for line in review(second, LOST if second % 2 else WELL)]
    assert len(lines) == BURST
    assert review(102, driver_problem="no driver.", gpu=LOST) == ["no driver. Waiting for the driver."]
    assert review(BURST_S + 2, LOST, driver_problem="no driver.") == [
        f"GPU 0: down: it fell off the bus (changes not logged: {100 - BURST})"
    ]
