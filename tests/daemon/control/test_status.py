import pytest
from msgspec.structs import replace

from dvfsd.daemon.control.status import node_status
from dvfsd.records import GpuSnapshot, Mode, Snapshot, Totals
from tests.support.ledger import terms


def test_time_spent_observing_dilutes_neither_the_saving_nor_the_slowdown():
    totals = Totals(
        busy_s=1105, delay_s=5, energy_j=10_900, baseline_j=11_000, observed_j=10_000, observed_busy_s=1000
    )
    snapshot = Snapshot(0.0, (GpuSnapshot(replace(terms(), mode=Mode.CONTROL), True, totals=totals),))
    [gpu] = node_status(snapshot, (), "", 0.0, simulated=False).gpus
    assert (gpu.saving_ratio, gpu.slowdown_ratio) == pytest.approx((0.1, 0.05))
    assert gpu.energy_joules == 10_900
