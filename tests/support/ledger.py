"""Small records, and histories made of them, for the tests of the ledger and of what reads it."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from dvfsd.config.records import Latency, Mode, Percentile, Profile, Server, WorkClass
from dvfsd.engine.snapshot import GpuSnapshot, ServerSnapshot, Snapshot
from dvfsd.estimate.records import Effect
from dvfsd.gpu.records import FULL_SPEED, Card, Lever, Link, Setting, Traffic
from dvfsd.jobs.records import Job, JobKind
from dvfsd.ledger import formats, store
from dvfsd.ledger.entries import Entry
from dvfsd.ledger.ledger import Ledger
from dvfsd.ledger.records import JobSnapshot, Totals
from dvfsd.policy.records import Decision, Estimate, PowerBudget, Prediction, TailSnapshot, Terms
from dvfsd.sampler.records import Observation

KWH = 3.6e6
CAP = Setting(cap_mhz=1005)


class Booking(NamedTuple):
    """What the ledger is told of a window, beside its readings."""

    estimate: Estimate
    in_force: Decision

    def under(self, **fields) -> "Booking":
        """The same estimate under another decision."""
        return Booking(self.estimate, replace(self.in_force, **fields))


def capped_with(effect: Effect) -> Booking:
    in_force = Decision(CAP, "Memory-bound work keeps its pace.", cause="measured")
    return Booking(Estimate(effect, tuned=True), in_force)


def observed(low: float, high: float, has_signal: bool = True, likely: float | None = None) -> Booking:
    prediction = Prediction(low, (low + high) / 2 if likely is None else likely, high, float(has_signal))
    return Booking(Estimate(prediction=prediction), Decision(FULL_SPEED, "Only observed.", cause="observe"))


UNCAPPED = Booking(
    Estimate(tuned=True), Decision(FULL_SPEED, "Compute-bound work runs at full speed.", cause="compute")
)
HELD = Booking(Estimate(), Decision(FULL_SPEED, "Not capped: held by the operator.", cause="hold"))
# Of 3600 s under this cap, 100 s are delay; of 1 kWh used, the baseline is 1.25 kWh.
CAPPED = capped_with(Effect(1 / 35, 0.8))


def wall(text: str) -> float:
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp()


def terms(index: int = 0, *, name: str = "Tesla V100", simulated: bool = False, **fields) -> Terms:
    card = Card(f"GPU-{index}", index, name, "volta", simulated=simulated)
    return Terms(card, Profile("volta", {}, {}, {}), Lever.LOCKED_CLOCKS, **fields)


def window(
    gpu: int = 0, start_s: float = 0.0, seconds: float = 1.0, jobs: Sequence[str] | None = (), **fields
) -> Observation:
    known = None if jobs is None else tuple(Job(job, JobKind.SLURM) for job in jobs)
    fields = {"setting": FULL_SPEED, "work_class": WorkClass.MEMORY, "busy_share": 1.0, **fields}
    fields.setdefault("energy_j", 1000.0 * seconds)
    return Observation(f"GPU-{gpu}", start_s, start_s + seconds, jobs=known, **fields)


def hour(when: str | float, booking: Booking = CAPPED, on: Terms | None = None, **fields) -> list[Entry]:
    """The entries of one busy hour, in which a GPU uses 1 kWh unless told otherwise."""
    on = on or terms()
    if booking.estimate.prediction is None:
        on = replace(on, mode=Mode.CONTROL)
    ledger = Ledger()
    seen = window(on.card.index, seconds=3600.0, setting=booking.in_force.setting, **fields)
    ledger.add(seen, *booking, on, wall(when) if isinstance(when, str) else when)
    return ledger.drain()


def write_history(path: Path, *hours: Sequence[Entry]) -> Path:
    with closing(sqlite3.connect(path)) as connection:
        formats.migrate(connection, path)
        store.add(connection, [entry for entries in hours for entry in entries])
    return path


def full_snapshot() -> Snapshot:
    """A node of one GPU, with a value for every metric."""
    card = replace(terms().card, link_capacity_bytes_s={Link.PCIE: 16e9})
    seen = window(
        setting=Setting(1005, 200.0, 877),
        power_w=180.5,
        power_limit_w=200.0,
        sm_mhz=990,
        mem_mhz=877,
        temp_c=61.0,
        throttles=frozenset({"thermal"}),
        links={Link.PCIE: Traffic(1e9, 2e9)},
    )
    totals = Totals(100, 80, 2, 50, 20_000, 25_000, 5000, 250, 750, 5, 20, 400, 12_000, 50, 80, 300)
    totals = replace(totals, run_s=40, tuned_run_s=40, run_delay_s=1, run_busy_s=20, tuned_run_busy_s=20)
    totals = replace(totals, compared_j=5000, predicted_busy_time_j=400, predicted_run_time_j=900)
    totals = replace(totals, delay_above_s=3, run_delay_below_s=0.5, saved_below_j=700)
    estimate = replace(CAPPED.estimate, prediction=Prediction(0.05, 0.07, 0.1, 1.0, scatter=0.02))
    by_class = {WorkClass.MEMORY: totals}
    gpu = GpuSnapshot(
        replace(terms(), card=card), True, "", seen, CAPPED.in_force, estimate, totals, by_class
    )
    job = JobSnapshot(Job("42", JobKind.SLURM), (card.uuid,), totals, 0.05)
    p99 = Percentile(Latency.TIME_TO_FIRST_TOKEN, 99, 5.0)
    server = ServerSnapshot(
        Server(
            "http://127.0.0.1:8000/metrics", {Latency.TIME_PER_TOKEN: 0.025}, percentiles=(p99,), name="chat"
        ),
        up=True,
        engine="vLLM",
        uuids=(card.uuid,),
        waiting=0.0,
        means_s={Latency.TIME_PER_TOKEN: 0.012, Latency.TIME_TO_FIRST_TOKEN: 1.2345},
        token_j=0.5,
        tails={p99: TailSnapshot(0.004, 500, 5.0)},
    )
    budget = PowerBudget("node", frozenset({card.uuid}), 200.0)
    return Snapshot(0.0, (gpu,), (job,), (budget,), servers=(server,))
