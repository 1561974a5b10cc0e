"""The work model of one job on one GPU: its time, its power and its progress, fitted to the same rows.

A cap is an upper limit on the SM clock. A row's amounts are the bytes and cycles of work that the counters
show. Progress is the work done in a second of run time. The profile holds the curves expected of the card's
model.
"""

from collections.abc import Sequence
from functools import cached_property

from dvfsd.estimate.power_model import PowerModel
from dvfsd.estimate.prior import Expected
from dvfsd.estimate.progress_model import ProgressModel
from dvfsd.estimate.rows import Row, total
from dvfsd.estimate.time_model import TimeModel

# It takes this much time of DRAM traffic under a cap to tell that utilization.memory no longer reads 100.
MIN_DRAM_S = 0.9


class Model:
    """The three fits to a job's rows. A row is a sum of the job's readings under one cap.

    With no rows under a cap, the model gives back its prior, which is the card's profile. That is how a
    saving is predicted for work that is only observed.
    """

    def __init__(self, rows: Sequence[Row], expected: Expected) -> None:
        self.rows, self.expected = rows, expected
        self.stretch = expected.stretch
        self.has_reference = any(row.is_reference for row in rows)
        self.time = TimeModel(rows, expected)
        self.has_work = self.time.mix.busy_s > 0
        self.measured_mhz = self.time.measured_mhz  # The caps under which the work has been measured.

    @cached_property
    def power(self) -> PowerModel:
        return PowerModel(self.rows, self.expected, self.time)

    @cached_property
    def progress(self) -> ProgressModel:
        return ProgressModel(self.rows, self.expected, self.time)

    @cached_property
    def references(self) -> Row:
        """The sum of the busy rows in which none of the job's GPUs had a cap."""
        return total(row for row in self.rows if row.is_reference)

    @cached_property
    def saturated_shares(self) -> dict[int | None, float]:
        """Under each cap, the share of the DRAM's time in which utilization.memory was stuck at 100.

        Seeing the counter stuck is proof at once, but not seeing it is proof only after `MIN_DRAM_S` of
        traffic. A cap with neither proof is left out.
        """
        shares = {}
        for cap_mhz in {row.cap_mhz for row in self.rows} if self.time.mix.saturated_s else ():
            under_cap = total(row for row in self.rows if row.cap_mhz == cap_mhz)
            dram_s = under_cap.busy_s * self.time.shares(under_cap.amounts).dram
            if dram_s >= MIN_DRAM_S or (dram_s and under_cap.saturated_s):
                shares[cap_mhz] = min(under_cap.saturated_s / dram_s, 1.0)
        return shares

    @cached_property
    def busy_share(self) -> float:
        """The busy share of all the time in the rows, pauses and capped time included."""
        everything = total(self.rows)
        return everything.busy_s / (everything.seconds or 1.0)
