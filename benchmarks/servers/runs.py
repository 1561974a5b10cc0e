"""Half an hour of the modelled server: under dvfsd, or at one clock throughout."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.servers.inputs import DURATION_S, MINUTE_S
from dvfsd.config.records import Latency
from dvfsd.config.schema import Config
from dvfsd.sim.batching import Batcher, Request
from dvfsd.sim.kernels import IDLE
from dvfsd.sim.server import ServedModel
from dvfsd.sim.specs import H100, CardSpec
from dvfsd.sim.world import World
from testbed.serving import ServedNode

Targets = Mapping[Latency, float]
Engines = Sequence[Sequence[Request]]  # The requests of each. An engine has a GPU to itself.


@dataclass(frozen=True)
class Spread:
    """The true values of one latency. Each row is for so many tokens or requests."""

    times_s: np.ndarray
    seconds: np.ndarray
    counts: np.ndarray

    @property
    def mean_s(self) -> float:
        return float(np.average(self.seconds, weights=self.counts))

    @cached_property
    def p99_s(self) -> float:
        order = np.argsort(self.seconds)
        ranks = np.cumsum(self.counts[order]) / self.counts.sum()
        return float(self.seconds[order][np.searchsorted(ranks, 0.99)])

    def late_share(self, target_s: float) -> float:
        return float(self.counts[self.seconds > target_s].sum() / self.counts.sum())

    def minutes_over(self, target_s: float) -> set[int]:
        """Those whose mean is above the target."""
        excess_s = np.bincount(
            (self.times_s // MINUTE_S).astype(int), (self.seconds - target_s) * self.counts
        )
        return set(np.flatnonzero(excess_s > 0))


@dataclass(frozen=True)
class Outcome:
    energy_j: float
    latencies: Mapping[Latency, Spread]
    reported_saving: float = 0.0
    forecast_saving: float = 0.0

    @property
    def tokens(self) -> float:
        return float(sum(spread.counts.sum() for spread in self.latencies.values()))

    @property
    def token_j(self) -> float:
        return self.energy_j / self.tokens

    def time_for_s(self, tokens: float) -> float:
        """When it had generated so many tokens, or its last one."""
        times_s = np.concatenate([spread.times_s for spread in self.latencies.values()])
        counts = np.concatenate([spread.counts for spread in self.latencies.values()])
        order = np.argsort(times_s)
        return float(np.interp(tokens, np.cumsum(counts[order]), times_s[order]))

    def saving(self, untuned: "Outcome") -> float:
        """For each token, so that work which was left undone does not pass for a saving."""
        return 1 - self.token_j / untuned.token_j

    def late_share(self, targets_s: Targets) -> float:
        return max(self.latencies[latency].late_share(target_s) for latency, target_s in targets_s.items())

    def missed_share(self, targets_s: Targets) -> float:
        """Of all minutes, those whose mean misses either target."""
        missed = (self.latencies[latency].minutes_over(target_s) for latency, target_s in targets_s.items())
        return len(set().union(*missed)) * MINUTE_S / DURATION_S


class Witness:
    """Keeps the true latency of every token, which dvfsd never sees."""

    def __init__(self) -> None:
        self._rows: dict[Latency, list[tuple[float, float, int]]] = defaultdict(list)

    def __call__(self, latency: Latency, now_s: float, seconds: float, count: int) -> None:
        if now_s < DURATION_S:
            self._rows[latency].append((now_s, seconds, count))

    def spreads(self) -> dict[Latency, Spread]:
        return {latency: Spread(*np.array(rows).T) for latency, rows in self._rows.items()}


def held(
    model: ServedModel,
    engines: Engines,
    cap_mhz: int | None = None,
    spec: CardSpec = H100,
    duration_s: float = DURATION_S,
) -> Outcome:
    """With no cap, it is the untuned server."""
    (card,) = World(lambda: 0.0).add_node([spec]).cards
    card.lock_mhz = cap_mhz and (0, cap_mhz)
    card.enforce_settings()
    decode, prefill, idle = (
        card.point_for(work, 0.0).activity for work in (model.decode, model.prefill, IDLE)
    )
    witness, energy_j = Witness(), 0.0
    for requests in engines:
        batcher = Batcher(model.batching, requests, witness)
        decode_s, prefill_s = batcher.run(duration_s, decode.speed, prefill.speed)
        idle_s = duration_s - decode_s - prefill_s
        energy_j += decode_s * decode.power_w + prefill_s * prefill.power_w + idle_s * idle.power_w
    return Outcome(energy_j, witness.spreads())


def tuned(
    model: ServedModel, engines: Engines, config: Config, seed: str, duration_s: float = DURATION_S
) -> Outcome:
    witness, job = Witness(), None
    with TemporaryDirectory() as runtime_dir:
        node = ServedNode(config, Path(runtime_dir), [H100] * len(engines), seed)
        for index, requests in enumerate(engines):
            never_exits = [*requests, Request(math.inf, 1, 1)]
            job = node.serve(never_exits, [index], model, witness, job).job
        node.run(duration_s)
    totals = [node.engine.ledger.totals(card.uuid) for card in node.engine.cards]
    baseline_j = sum(each.baseline_j for each in totals)
    return Outcome(
        energy_j=sum(node.node.truth(index).energy_j for index in range(len(engines))),
        latencies=witness.spreads(),
        reported_saving=sum(each.saved_j for each in totals) / baseline_j,
        forecast_saving=sum(each.predicted_likely_j for each in totals) / baseline_j,
    )
