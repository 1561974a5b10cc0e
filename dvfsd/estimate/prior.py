"""What a card's profile expects of a lower clock, before anything has been measured.

A profile holds curves of power and time against the clock, for each class of work on one model of card. A
job's work is split into amounts: DRAM bytes, link bytes, Tensor Core cycles, other arithmetic, and opaque
time that no counter explains. A cap's stretch is the uncapped clock over the capped one, less 1.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from dvfsd.config.curves import point_at
from dvfsd.config.records import Profile, WorkClass
from dvfsd.estimate.clocks import UncappedClocks
from dvfsd.gpu.records import Card
from dvfsd.sampler.records import Amounts

# Matrix products use up to the first of these shares of the peak bandwidth, and streaming kernels use at
# least the second.
COMPUTE_BANDWIDTH, MEMORY_BANDWIDTH = 0.2, 0.78

Shape = Callable[[int | None], float]  # A quantity under a cap, over the same with none.


class Ratios(NamedTuple):
    power: float
    time: float


_RatiosAt = Callable[[int | None], Ratios]


def expected_ratios(profile: Profile, work_class: WorkClass, from_mhz: float, to_mhz: float) -> Ratios:
    """The power and the time that the profile expects at `to_mhz`, each over that at `from_mhz`."""
    if to_mhz > from_mhz:
        return Ratios(*(1 / ratio for ratio in expected_ratios(profile, work_class, to_mhz, from_mhz)))
    if not 0 < to_mhz < from_mhz:
        return Ratios(1.0, 1.0)
    curve = profile.curves[work_class]
    before, after = point_at(curve, round(from_mhz)), point_at(curve, round(to_mhz))
    # Whatever the profile says, a lower clock cannot speed work up, nor slow it by more than the clock.
    most = 1.0 if work_class is WorkClass.IDLE else from_mhz / to_mhz
    time_ratio = min(max(after.relative_time / before.relative_time, 1.0), most)
    return Ratios(after.relative_power / before.relative_power, time_ratio)


class Expected:
    """The profile's curves, as they apply to each amount of one job's work."""

    def __init__(
        self, card: Card, profile: Profile, clocks: UncappedClocks, *, has_gpm: bool, load_ratio: float
    ) -> None:
        """`load_ratio` is this GPU's part of the job, over that of the GPU which it waits for."""
        self.card, self.clocks, self.has_gpm = card, clocks, has_gpm
        self.stretch, self.spread = cache(clocks.stretch), cache(clocks.spread)
        self.safe_bound, self._mean_mhz = cache(clocks.safe_bound), clocks.mean_mhz
        # The seconds that cycles take with no cap, for each second that they would take at the top clock.
        self.per_cycle = (card.max_sm_mhz or self._mean_mhz or 1) / (self._mean_mhz or 1)
        self._profile, self.load_ratio = profile, load_ratio
        self._ratios = cache(self._class_ratios)

    def time_shapes(self, mix: Amounts, busy_s: float) -> list[Shape]:
        """For each field of `Amounts` in turn, how its time is expected to grow under a cap.

        A GPU with a smaller share of the job slows the job only once it takes longer than the busiest GPU.
        """

        def shape(ratios: _RatiosAt) -> Shape:
            return lambda cap_mhz: max(self.load_ratio * ratios(cap_mhz).time, 1.0)

        return list(map(shape, self._by_amount(mix, busy_s)))

    def power_shapes(self, mix: Amounts, busy_s: float) -> list[Shape]:
        def shape(ratios: _RatiosAt) -> Shape:
            return lambda cap_mhz: ratios(cap_mhz).power

        return list(map(shape, self._by_amount(mix, busy_s)))

    def idle_power(self, cap_mhz: int | None) -> float:
        """The idle power under a cap, over that with none.

        No power limit binds an idle card, so with no cap it is taken to hold the boost clock.
        """
        boost_mhz = self.clocks.boost_mhz
        held_mhz = min(cap_mhz or boost_mhz, boost_mhz)
        return expected_ratios(self._profile, WorkClass.IDLE, boost_mhz, held_mhz).power

    def _by_amount(self, mix: Amounts, busy_s: float) -> list[_RatiosAt]:
        """For each field of `Amounts` in turn, its expected power and time as a function of the cap.

        DRAM traffic blends the memory curve with the compute curve, by how much bandwidth the work uses. The
        time of opaque work, which no counter explains, follows the clock in full.
        """
        # The share of the peak bandwidth that is used, in the busy time that is not opaque.
        bandwidth = mix.dram / max(busy_s - mix.opaque, mix.dram) if mix.dram else 1.0
        memory_bound = min(
            max((bandwidth - COMPUTE_BANDWIDTH) / (MEMORY_BANDWIDTH - COMPUTE_BANDWIDTH), 0), 1
        )

        def compute(cap_mhz: int | None) -> Ratios:
            return self._ratios(WorkClass.COMPUTE, cap_mhz)

        def dram(cap_mhz: int | None) -> Ratios:
            one, other = self._ratios(WorkClass.MEMORY, cap_mhz), compute(cap_mhz)
            return Ratios(
                memory_bound * one.power + (1 - memory_bound) * other.power,
                memory_bound * one.time + (1 - memory_bound) * other.time,
            )

        def link(cap_mhz: int | None) -> Ratios:
            return self._ratios(WorkClass.COMMUNICATION, cap_mhz)

        def opaque(cap_mhz: int | None) -> Ratios:
            return Ratios(compute(cap_mhz).power, 1 + self.stretch(cap_mhz))

        return [dram, link, compute, compute, opaque]

    def _class_ratios(self, work_class: WorkClass, cap_mhz: int | None) -> Ratios:
        mhz = self._mean_mhz
        return expected_ratios(self._profile, work_class, mhz, mhz / (1 + self.stretch(cap_mhz)))
