"""What is remembered of one GPU's recent work, and when it is forgotten."""

import math
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.records import Observation, WorkClass, WorkDone

MEMORY_S = 400.0  # Capped time counts for this long, in the curve and in the account.
REFERENCE_WINDOWS = 30  # Busy ones are kept by count, since a budget of `unlimited` takes few.
SPELL_S = 5.0
SLOWEST_REFRESH_S = 1.0  # Of utilization, by NVML's documentation.
BLIND_DELAY_S = 0.25  # The most that is risked, beyond the budget, on work that has no price.
LATEST = 3  # This many windows in a row can show that the work has changed.
SAME_POWER = 0.03  # Two limits, or two readings of steady power, that are this close are the same.
LIGHTER = 0.8  # Leaves room for the ordinary swings of power.


class Window(Struct, frozen=True):
    """About a second of work under one cap, and the circumstances in which it was done."""

    end_s: float
    cap_mhz: int | None
    work: WorkDone
    work_class: WorkClass
    limit_w: float = math.inf
    peer_busy_s: float = 0.0  # The busy time of the job's busiest other GPU on this node.
    reference: bool = False  # None of the job's GPUs on this node had a cap,
    joint: bool = False  # nor those on its other nodes.


class Spell(Struct, frozen=True):
    """Busy time under one cap. Unlike windows, spells leave out nothing, not even the moments of a change."""

    start_s: float
    cap_mhz: int | None
    busy_s: float


class Evidence(Struct, frozen=True):
    references: tuple[Window, ...] = ()
    capped: tuple[Window, ...] = ()
    spells: tuple[Spell, ...] = ()
    last_window_s: float = -math.inf
    hot_s: float = -math.inf  # When heat last held the clock down,
    sustained_w: float = math.inf  # and the most that the card could draw then.
    changed_s: float = -math.inf  # Earlier windows were of work that answered a cap differently.
    blind_delay_s: float = 0.0  # What has been risked since the model last priced a window.
    wake_debt_s: float = 0.0  # Delay from leaving the idle cap that the work since has not earned back.

    @property
    def current(self) -> list[Window]:
        return [each for each in self.capped if each.end_s > self.changed_s]

    @property
    def is_blind(self) -> bool:
        return self.blind_delay_s >= BLIND_DELAY_S


def with_poll(evidence: Evidence, seen: Observation, *, waking: bool) -> Evidence:
    """Work that wakes a GPU from its idle cap may have run for a refresh and a poll before it is seen."""
    spells, cap_mhz = evidence.spells, seen.setting.cap_mhz
    busy_s = (seen.busy_share or 0.0) * seen.window_s
    if waking and seen.busy_share:
        busy_s = seen.busy_share * SLOWEST_REFRESH_S + seen.window_s
    if spells and (last := spells[-1]).cap_mhz == cap_mhz and seen.end_s - last.start_s < SPELL_S:
        return replace(evidence, spells=(*spells[:-1], replace(last, busy_s=last.busy_s + busy_s)))
    recent = (spell for spell in spells if seen.end_s - spell.start_s <= MEMORY_S)
    return replace(evidence, spells=(*recent, Spell(seen.start_s, cap_mhz, busy_s)))


def with_window(evidence: Evidence, window: Window) -> Evidence:
    evidence = _under_limit(_with_heat(evidence, window), window.limit_w)
    capped = tuple(each for each in evidence.capped if window.end_s - each.end_s <= MEMORY_S)
    evidence = replace(evidence, capped=capped, last_window_s=window.end_s)
    if window.cap_mhz is not None:
        evidence = replace(evidence, capped=(*capped, window))
        return _forgotten(evidence) if _would_run_faster(evidence) else evidence
    if not window.reference or (evidence.references and _sprints(window, evidence)):
        return evidence
    windows = (*evidence.references, window)
    busy = [each for each in windows if each.work.is_busy][-REFERENCE_WINDOWS:]
    idle = [each for each in windows if not each.work.is_busy][-LATEST:]
    return replace(evidence, references=(*idle, *busy))


def _forgotten(evidence: Evidence) -> Evidence:
    return replace(evidence, references=(), capped=(), spells=())


def _with_heat(evidence: Evidence, window: Window) -> Evidence:
    """The limit is forgotten in time, since the cooling may have improved."""
    work = window.work
    if window.end_s > evidence.hot_s + MEMORY_S:
        evidence = replace(evidence, sustained_w=math.inf)
    held_down = "thermal" in work.throttles and fmean(work.clocks_mhz) < (window.cap_mhz or math.inf)
    if not held_down or work.busy_s < LIGHTER * work.seconds:
        return evidence
    evidence = replace(evidence, hot_s=window.end_s, sustained_w=min(work.power_w, evidence.sustained_w))
    return _forgotten(evidence) if any(_sprints(each, evidence) for each in evidence.references) else evidence


def _sprints(window: Window, evidence: Evidence) -> bool:
    """A card that is still cool, or has cooled under a cap, runs faster than it could keep up."""
    return window.work.power_w > evidence.sustained_w * (1 + SAME_POWER)


def _under_limit(evidence: Evidence, limit_w: float) -> Evidence:
    """Forget the windows that would have gone otherwise under this power limit.

    References go all together, since the light ones that it spares would make the baseline too low.
    """

    def holds(window: Window) -> bool:
        unlimited = "power" not in window.work.throttles and window.work.power_w < limit_w
        return unlimited or math.isclose(window.limit_w, limit_w, rel_tol=SAME_POWER)

    if all(map(holds, evidence.references)):
        return evidence
    return replace(evidence, references=(), capped=tuple(filter(holds, evidence.capped)))


def _would_run_faster(evidence: Evidence) -> bool:
    """Whether the references were all throttled, and the latest work is too light to be.

    Voltage falls at most in step with the clock, so a cap lowers power at most by the cube.
    """
    busy = [each.work for each in evidence.references if each.work.is_busy]
    if len(evidence.capped) < LATEST or not busy or not all(work.throttles for work in busy):
        return False
    least = LIGHTER * min(work.power_w / fmean(work.clocks_mhz) ** 3 for work in busy)
    return all(
        work.busy_s > work.seconds / 2 and work.power_w < least * fmean(work.clocks_mhz) ** 3
        for work in (each.work for each in evidence.capped[-LATEST:])
    )
