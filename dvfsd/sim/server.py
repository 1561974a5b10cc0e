"""A simulated inference server: a job that batches requests on its cards, and serves vLLM's metrics.

The server advances in slices of time. A page is the Prometheus text that its metrics URL would return. A
witness is a callback that is told each token's true latency.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import accumulate
from random import Random

from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Latency, Server
from dvfsd.jobs.records import Job
from dvfsd.sim.batching import Batcher, Batching, Request, Witness
from dvfsd.sim.card import OperatingPoint, SimCard
from dvfsd.sim.jobs import Run
from dvfsd.sim.kernels import IDLE, KERNELS
from dvfsd.sim.work import Work, blend
from dvfsd.sim.world import World

URL = "http://simulated:8000/metrics"
MODEL_NAME = "simulated-7b"
SLICE_S = 0.1  # The counters show a slice's mean, and a new clock reaches the server with the next slice.

# vLLM's names, and some of its default bucket edges.
HISTOGRAMS = {
    Latency.TIME_PER_TOKEN: "inter_token_latency_seconds",
    Latency.TIME_TO_FIRST_TOKEN: "time_to_first_token_seconds",
}
EDGES_S = {
    Latency.TIME_PER_TOKEN: (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, math.inf),
    Latency.TIME_TO_FIRST_TOKEN: (
        *(0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
        *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, math.inf),
    ),
}

# Fitted to the steps of a 7B-shaped decoder on a real H100. The two limits are assumed.
H100_7B = Batching(weights_s=6.05e-3, request_s=47e-6, prompt_token_s=23.2e-6, max_batch=64, step_tokens=2048)


class ServedModel(Struct, frozen=True):
    batching: Batching = H100_7B
    decode: Work = KERNELS["decode"]
    prefill: Work = KERNELS["tensor"]


def chat(per_second: Callable[[float], float], seed: int, duration_s: float = math.inf) -> Iterator[Request]:
    """Requests of random lengths, which arrive at random at a rate that may change with time."""
    random, arrival_s = Random(seed), 0.0
    while (arrival_s := arrival_s + random.expovariate(per_second(arrival_s))) < duration_s:
        yield Request(arrival_s, random.randint(100, 2000), random.randint(20, 400))


class SimServer(Run):
    """An inference server as a simulated job, whose cards take each step together."""

    def __init__(
        self,
        world: World,
        job: Job,
        cards: Sequence[SimCard],
        model: ServedModel,
        requests: Iterable[Request],
        witness: Witness | None = None,
    ) -> None:
        """The times of the requests, and those told to the witness, count from now."""
        super().__init__(job, cards, (), world.now_s)
        self._model = model
        self._witness = witness
        self._batcher = Batcher(model.batching, requests, self._count)
        self._start_s = self._slice_end_s = world.now_s
        self._seconds = dict.fromkeys(Latency, 0.0)
        self._counts = {latency: [0] * len(edges_s) for latency, edges_s in EDGES_S.items()}  # By bucket.
        self._publish()

    @property
    def waiting(self) -> int:
        return self._published[2]

    def plan(self, now_s: float) -> float | None:
        """Serve the next slice at the cards' present clocks. Returns when it ends, or None once done."""
        batcher, model = self._batcher, self._model
        if now_s < self._slice_end_s:
            return self._slice_end_s
        if batcher.finished:
            return None
        # The batcher runs a slice ahead of the world, and a page must not show that future.
        self._publish()
        decodes = [card.point_for(model.decode, now_s) for card in self.cards]
        prefills = [card.point_for(model.prefill, now_s) for card in self.cards]
        begin_s = batcher.now_s
        decode_s, prefill_s = batcher.run(begin_s + SLICE_S, _slowest(decodes), _slowest(prefills))
        for card, decode, prefill in zip(self.cards, decodes, prefills, strict=True):
            point = card.point_for(IDLE, now_s)
            if busy_s := decode_s + prefill_s:
                busy = _in_turn(decode, prefill, decode_s / busy_s) if prefill_s else decode
                busy_share = min(busy_s / (batcher.now_s - begin_s), 1.0)
                point = busy._replace(activity=blend(busy.activity, point.activity, busy_share))
            card.run(point, now_s)
        self._slice_end_s = self._start_s + batcher.now_s
        return self._slice_end_s

    def page(self, engine: int = 0) -> bytes:
        seconds, counts, waiting, running = self._published
        labels = f'engine="{engine}",model_name="{MODEL_NAME}"'
        values: dict[str, float] = {
            "generation_tokens_total": sum(map(sum, counts.values())),
            "num_requests_waiting": waiting,
            "num_requests_running": running,
        }
        buckets = []
        for latency, name in HISTOGRAMS.items():
            values |= {f"{name}_sum": seconds[latency], f"{name}_count": sum(counts[latency])}
            for edge_s, within in zip(EDGES_S[latency], accumulate(counts[latency]), strict=True):
                buckets.append(f'vllm:{name}_bucket{{{labels},le="{edge_s}"}} {within}\n')
        lines = [f"vllm:{name}{{{labels}}} {value}\n" for name, value in values.items()]
        return "".join(lines + buckets).encode()

    def _publish(self) -> None:
        counts = {latency: each.copy() for latency, each in self._counts.items()}
        self._published = (self._seconds.copy(), counts, len(self._batcher.waiting), self._batcher.running)

    def _count(self, latency: Latency, now_s: float, seconds: float, tokens: int) -> None:
        self._seconds[latency] += seconds * tokens
        self._counts[latency][bisect_left(EDGES_S[latency], seconds)] += tokens
        if self._witness:
            self._witness(latency, now_s, seconds, tokens)


class SimSource:
    """Stands in for HTTP, so that a simulated node reaches no real server.

    Several servers on the node share the page, as if they were one server's data-parallel engines.
    """

    user_trusted = True  # The server's user may steer the GPUs of other jobs too.

    def __init__(self, world: World, server: Server) -> None:
        self._world = world
        self._url = server.url

    def page(self) -> Generator[bytes, None, None]:
        with self._world.present():
            page = b"".join(each.page(number) for number, each in enumerate(self._running()))
        yield page

    def knock(self) -> None:
        """Raise an error unless a server runs, as a real connection would."""
        self.listener()

    def listener(self) -> Job:
        with self._world.present():
            return self._running()[0].job

    def family(self, pids: frozenset[int]) -> frozenset[int]:
        """Those of the pids that belong to the server."""
        with self._world.present():
            return pids & {pid for engine in self._running() for card in engine.cards for pid in card.pids}

    def _running(self) -> list[SimServer]:
        engines = [run for run in dict.fromkeys(self._world.runs()) if isinstance(run, SimServer)]
        if engines and self._url == URL:
            return engines
        raise DvfsdError(f"it is not on this simulated node. The node `serving` has one, at {URL}.")


def _slowest(points: Iterable[OperatingPoint]) -> float:
    return min(point.activity.speed for point in points)


def _in_turn(first: OperatingPoint, second: OperatingPoint, first_share: float) -> OperatingPoint:
    """The mean of two operating points that take turns, with `first_share` of the time in the first.

    A power limit may give the two different clocks, so the Tensor Cores' activity is weighted by cycles
    and not by time. The other pipes do too little here for that to matter.
    """
    sm_mhz = first.sm_mhz * first_share + second.sm_mhz * (1 - first_share)
    first_cycles = first.sm_mhz * first_share / sm_mhz
    tensor = first.activity.tensor * first_cycles + second.activity.tensor * (1 - first_cycles)
    activity = blend(first.activity, second.activity, first_share)._replace(tensor=tensor)
    return OperatingPoint(round(sm_mhz), first.event_reasons | second.event_reasons, activity)
