"""Half an hour of the modelled server: under dvfsd, or at one setting throughout."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Spread:
    """Of one latency, over tokens or requests."""

    mean_s: float
    p50_s: float
    p99_s: float
    minutes_s: Mapping[int, float]  # The mean in each minute that had any.


@dataclass(frozen=True)
class Outcome:
    energy_j: float
    latencies: Mapping[Latency, Spread]
    reported_saving: float = 0.0
    clock_changes: int = 0

    def saving(self, untuned: "Outcome") -> float:
        return 1 - self.energy_j / untuned.energy_j

    def missed_share(self, targets_s: Targets) -> float:
        """Of all minutes, those that miss either target."""
        missed = {
            minute
            for latency, target_s in targets_s.items()
            for minute, mean_s in self.latencies[latency].minutes_s.items()
            if mean_s > target_s
        }
        return len(missed) * MINUTE_S / DURATION_S


class Witness:
    """Keeps the true latency of every token, which dvfsd never sees."""

    def __init__(self) -> None:
        self._rows: dict[Latency, list[tuple[float, float, int]]] = defaultdict(list)

    def __call__(self, latency: Latency, now_s: float, seconds: float, count: int) -> None:
        if now_s < DURATION_S:
            self._rows[latency].append((now_s, seconds, count))

    def spreads(self) -> dict[Latency, Spread]:
        return {latency: _spread(*np.array(rows).T) for latency, rows in self._rows.items()}


def _spread(times_s: np.ndarray, seconds: np.ndarray, counts: np.ndarray) -> Spread:
    minutes = (times_s // MINUTE_S).astype(int)
    sums_s, totals = np.bincount(minutes, seconds * counts), np.bincount(minutes, counts)
    order = np.argsort(seconds)
    ranks = np.cumsum(counts[order]) / counts.sum()
    p50_s, p99_s = seconds[order][np.searchsorted(ranks, [0.5, 0.99])]
    by_minute = {int(minute): sums_s[minute] / totals[minute] for minute in np.flatnonzero(totals)}
    return Spread(sums_s.sum() / totals.sum(), p50_s, p99_s, by_minute)


def held(
    model: ServedModel,
    requests: Sequence[Request],
    cap_mhz: int | None = None,
    limit_w: float = math.inf,
    spec: CardSpec = H100,
) -> Outcome:
    """With no setting, it is the untuned server."""
    (card,) = World(lambda: 0.0).add_node([spec]).cards
    card.lock_mhz, card.limit_w = cap_mhz and (0, cap_mhz), min(limit_w, spec.limit_w)
    card.enforce_settings()
    decode, prefill, idle = (
        card.point_for(work, 0.0).activity for work in (model.decode, model.prefill, IDLE)
    )
    witness = Witness()
    decode_s, prefill_s = Batcher(model.batching, requests, witness).run(
        DURATION_S, decode.speed, prefill.speed
    )
    idle_s = DURATION_S - decode_s - prefill_s
    energy_j = decode_s * decode.power_w + prefill_s * prefill.power_w + idle_s * idle.power_w
    return Outcome(energy_j, witness.spreads())


def tuned(model: ServedModel, requests: Sequence[Request], config: Config, seed: str) -> Outcome:
    witness = Witness()
    with TemporaryDirectory() as runtime_dir:
        node = ServedNode(config, Path(runtime_dir), seed=seed)
        node.serve([*requests, Request(math.inf, 1, 1)], model=model, witness=witness)  # It never exits.
        node.run(DURATION_S)
    totals = node.engine.ledger.totals(node.engine.cards[0].uuid)
    return Outcome(
        node.node.truth(0).energy_j, witness.spreads(), totals.saved_j / totals.baseline_j, node.changes
    )
