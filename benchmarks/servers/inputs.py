"""The modelled server's inputs: measured vLLM sweeps and real arrivals, both read in place."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np

from dvfsd.base.errors import InputError
from dvfsd.sim.batching import Batching, Request
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.server import H100_7B, ServedModel
from dvfsd.sim.specs import H100, CardSpec
from dvfsd.sim.work import Activity

MINUTE_S = 60.0
DURATION_S = 30 * MINUTE_S
PERIOD_S = 5 * MINUTE_S
LOADS = {"light": 0.25, "medium": 0.55, "near-full": 0.9}
STEADY_TRACE, BURSTY_TRACE = "azure-2023-conv.csv", "azure-2023-code.csv"
CLIENTS = {"light": 4, "medium": 16, "near-full": 60}  # In a closed loop. A batch holds 64 requests.
ENGINES = 8


def read_rows(file: Path) -> list[dict[str, str]]:
    try:
        with file.open(newline="", encoding="utf-8-sig") as stream:
            return list(csv.DictReader(stream))
    except OSError as error:
        raise InputError(
            f"cannot read {file}: {error.strerror}. See docs/how-it-works/latency.md for the inputs."
        ) from None


@dataclass(frozen=True, eq=False)
class Curve:
    """Speed and power by clock, as the mean of some measured workloads. Between two clocks each is a line."""

    sweeps: tuple[np.ndarray, ...]  # Rows of MHz, speed and watts, by ascending clock.
    counters: Activity  # At the top of the sweep.

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        speed, power_w = (
            fmean(np.interp(sm_mhz, sweep[:, 0], sweep[:, column]) for sweep in self.sweeps)
            for column in (1, 2)
        )
        top_mhz = max(sweep[-1, 0] for sweep in self.sweeps)
        if sm_mhz > top_mhz:  # The card's power limit ended the sweep, so it cannot hold this clock.
            power_w = spec.limit_w + 1
        tensor = float(self.counters.tensor * speed * top_mhz / sm_mhz)
        dram = self.counters.dram * speed
        return self.counters._replace(speed=speed, power_w=power_w, dram=dram, tensor=tensor)


def curve(workloads: Sequence[Sequence[dict[str, str]]], time_column: str, counters: Activity) -> Curve:
    sweeps = []
    for rows in workloads:
        sweep = np.array(
            sorted([float(row[key]) for key in ("sm_mhz", time_column, "power_w")] for row in rows)
        )
        sweep[:, 1] = sweep[-1, 1] / sweep[:, 1]
        sweeps.append(sweep)
    return Curve(tuple(sweeps), counters)


@cache
def h100_model(sweeps: Path) -> ServedModel:
    rows = read_rows(sweeps / "h100-sxm-vllm-powercap.csv")
    one, many, prefill = (
        [row for row in rows if row["workload"].endswith(name)]
        for name in ("decode/b1", "decode/b32", "prefill/b1")
    )
    return ServedModel(
        decode=curve([one, many], "itl_s", KERNELS["decode"].at(H100, H100.boost_mhz)),
        prefill=curve([prefill], "time_s", KERNELS["tensor"].at(H100, H100.boost_mhz)),
    )


@cache
def trace(file: Path) -> list[Request]:
    rows = read_rows(file)
    return [Request(float(r["arrival_s"]), int(r["prompt_tokens"]), int(r["output_tokens"])) for r in rows]


def replayed(requests: Sequence[Request], speed: float, start: int = 0) -> list[Request]:
    """Half an hour of a trace, played faster or slower from this request on, and looped."""
    span_s = requests[-1].arrival_s * (1 + 1 / len(requests))

    def looped() -> Iterator[Request]:
        for number in count(start):
            lap, place = divmod(number, len(requests))
            since_s = lap * span_s + requests[place].arrival_s - requests[start].arrival_s
            yield requests[place]._replace(arrival_s=since_s / speed)

    return list(takewhile(lambda request: request.arrival_s < DURATION_S, looped()))


def at_load(requests: Sequence[Request], batching: Batching, load: float, start: int) -> list[Request]:
    """The trace at the speed at which its busiest minute takes this share of what the server can do."""
    slow, fast = 0.05, 40.0
    while fast / slow > 1.01:
        speed = (slow * fast) ** 0.5
        too_busy = _busiest_minute(replayed(requests, speed, start), batching) > load
        slow, fast = (slow, speed) if too_busy else (speed, fast)
    return replayed(requests, slow, start)


def arrivals(folder: Path, kind: str, load: str, seed: int) -> list[list[Request]]:
    """The requests of each engine. Every kind but the bursty one is made from the steady trace."""
    requests, random = trace(folder / (BURSTY_TRACE if kind == "bursty" else STEADY_TRACE)), Random(seed)
    if kind == "prefill only":
        requests = [each._replace(output_tokens=1) for each in requests]
    if kind == "decode only":  # The prompt's cache comes from another worker.
        requests = [each._replace(prompt_tokens=1) for each in requests]
    starts = [random.randrange(len(requests)) for _ in range(ENGINES if kind == "eight engines" else 1)]
    if kind == "closed loop":  # More requests than the clients can get through.
        return [at_load(requests, H100_7B, 2.0, starts[0])]
    played = [at_load(requests, H100_7B, LOADS[load], start) for start in starts]
    if kind == "changing":  # Every other period has a third of its requests.
        return [[each for n, each in enumerate(played[0]) if each.arrival_s // PERIOD_S % 2 or n % 3 == 0]]
    return played


def _busiest_minute(requests: Sequence[Request], batching: Batching) -> float:
    token_s = batching.weights_s / batching.max_batch + batching.request_s  # With every batch full.
    work_s: Counter[float] = Counter()
    for arrival_s, prompt_tokens, output_tokens in requests:
        work_s[arrival_s // MINUTE_S] += prompt_tokens * batching.prompt_token_s + output_tokens * token_s
    return max(work_s.values()) / MINUTE_S
