"""Simulated jobs. A job is a series of steps, and its cards take each step together."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random

from msgspec import Struct

from dvfsd.jobs.records import Job
from dvfsd.sim.card import SimCard
from dvfsd.sim.kernels import IDLE
from dvfsd.sim.work import Work, blend


class Step(Struct, frozen=True):
    """A period of one kind of work. On several cards, every card waits for the slowest."""

    work: Work
    work_s: float = math.inf  # How long it takes at the boost clock.
    shares: tuple[float, ...] = ()  # Each card works for `work_s` times its share. Empty means 1 for all.
    waiting: Work = IDLE  # What a card does while it waits.
    # If False, the step stands for many iterations, too short for any counter to show the waits.
    one_iteration: bool = False


def rest(seconds: float = math.inf) -> Step:
    """The job keeps its context and runs nothing."""
    return Step(IDLE, seconds)


class Serving:
    """A server that takes requests one at a time, as they arrive at random."""

    def __init__(self, request: Sequence[Step], load: float, duration_s: float, seed: int) -> None:
        """`load` is the share of the time that it is busy at the boost clock."""
        self._request = request
        self._mean_gap_s = sum(step.work_s for step in request) / load
        self._duration_s = duration_s
        self._seed = seed
        self.latencies_s: list[float] = []

    def steps(self, now: Callable[[], float]) -> Iterator[Step]:
        """The same requests arrive at the same times, however fast they are served."""
        random = Random(self._seed)
        arrival_s = now()
        end_s = arrival_s + self._duration_s
        while (arrival_s := arrival_s + random.expovariate(1 / self._mean_gap_s)) < end_s:
            if arrival_s > now():
                yield rest(arrival_s - now())
            for step in self._request:
                yield Step(step.work, step.work_s * random.uniform(0.5, 1.5))
            self.latencies_s.append(now() - arrival_s)


class Run:
    """One job on its cards. Its caller must call `plan` again whenever a card's clock changes."""

    def __init__(self, job: Job, cards: Sequence[SimCard], steps: Iterable[Step], now_s: float) -> None:
        self.job = job
        self.cards = cards
        self.finish_s: float | None = None
        self._steps = iter(steps)
        self._step = rest(0)
        self._ends_s = [now_s] * len(cards)  # When each card will have done its part of the step,
        self._speeds = [1.0] * len(cards)  # and how much of the step's `work_s` it does each second.

    @property
    def step_ends_s(self) -> float:
        return max(self._ends_s)

    def finish(self, now_s: float) -> None:
        self.finish_s = now_s

    def plan(self, now_s: float) -> float | None:
        """Set each card going at its present clock. Returns when to plan again, or None at the end."""
        if now_s < self.step_ends_s:
            left_s = [
                (end_s - now_s) * speed for end_s, speed in zip(self._ends_s, self._speeds, strict=True)
            ]
        elif step := next(self._steps, None):
            self._step, left_s = step, [step.work_s] * len(self.cards)
        else:
            return None
        self._run_cards(left_s, now_s)
        self._ends_s = [
            now_s + max(left, 0) / speed for left, speed in zip(left_s, self._speeds, strict=True)
        ]
        changes_s = [end_s for end_s in self._ends_s if end_s > now_s] or [now_s]
        return min(*changes_s, *(card.overheats_s() for card in self.cards))

    def _run_cards(self, left_s: Sequence[float], now_s: float) -> None:
        step = self._step
        points = [card.point_for(step.work, now_s) for card in self.cards]
        shares = step.shares or (1.0,) * len(points)
        # Work with no speed is a pause, which lasts as long at any clock.
        own = [(point.activity.speed or 1.0) / share for share, point in zip(shares, points, strict=True)]
        self._speeds = own if step.one_iteration else [min(own)] * len(own)
        for card, point, left, speed, own_speed in zip(
            self.cards, points, left_s, self._speeds, own, strict=True
        ):
            if left <= 0:
                card.run(card.point_for(step.waiting, now_s), now_s)
            # The card is faster than the slowest, so it shows a mean of working and waiting.
            elif speed < own_speed:
                waiting = card.point_for(step.waiting, now_s).activity
                card.run(point._replace(activity=blend(point.activity, waiting, speed / own_speed)), now_s)
            else:
                card.run(point, now_s)
