"""The state of the whole node after one cycle, for the exporter and `status`."""

from collections.abc import Mapping

from msgspec import Struct

from dvfsd.config.records import (
    Latency,
    Percentile,
    Server,
    WorkClass,
)
from dvfsd.gpu.records import Lever
from dvfsd.ledger.records import HistoryLosses, JobSnapshot, Totals
from dvfsd.policy.records import (
    ClockFloor,
    Decision,
    Estimate,
    PowerBudget,
    TailSnapshot,
    Terms,
)
from dvfsd.sampler.records import Observation


class GpuSnapshot(Struct, frozen=True):
    terms: Terms  # What the policy may do with it now, including its card, mode and slowdown budget.
    up: bool
    problem: str = ""  # Why it is down, or why its lever does not work.
    observation: Observation | None = None  # The latest.
    decision: Decision | None = None
    estimate: Estimate = Estimate()  # The estimate for the latest observation.
    totals: Totals = Totals()
    class_totals: Mapping[WorkClass, Totals] = {}
    clock_changes: int = 0
    write_failures: int = 0
    other_owner: bool = False  # Another program controls its clock.
    refused: frozenset[Lever] = frozenset()  # The levers that its driver has refused.


class ServerSnapshot(Struct, frozen=True):
    server: Server
    up: bool  # Its latency can be measured, and its GPUs are known.
    problem: str = ""
    engine: str = ""
    models: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    # The lowest clock that keeps its latency targets, or None while it has no GPU.
    floor: ClockFloor | None = None
    waiting: float | None = None  # The number of requests in its queues.
    # Each latency's mean over the last minute, in the model, engine or priority where it is worst.
    means_s: Mapping[Latency, float] = {}
    token_j: float | None = None  # The energy per generated token over the last minute.
    tails: Mapping[Percentile, TailSnapshot] = {}  # For each percentile target, the share that was late.
    how_to_add_an_edge: str = ""  # How its engine is told to add a bucket edge to a latency histogram.
    tokens: float = 0.0  # These two are since the start, for the time in which its metrics could be used.
    energy_j: float = 0.0


class Health(Struct, frozen=True):
    """The daemon's own state."""

    config_hash: str = ""
    config_valid: bool = True  # False after a reload was refused.
    driver_problem: str = ""
    detached: bool = False  # The driver is closed, for `dvfsd hold --detach`.
    loop_lag_s: float = 0.0  # How late the control loop runs.
    stalled: bool = False
    cycles: int = 0
    policy_errors: int = 0
    pending_restores: int = 0  # Journal entries that could not be undone yet.
    history_problem: str = ""
    history_losses: HistoryLosses = HistoryLosses()
    lost_job_records: int = 0  # Those that a job's epilog could not add to jobs.jsonl.
    pods_problem: str = ""  # Why the Kubernetes API cannot be followed.
    schedule: str = ""  # The name of the configured time window that is in force, if any.
    unopened_gpus: Mapping[int, str] = {}  # By index, the problem of each GPU that has never answered.


class Snapshot(Struct, frozen=True):
    wall_s: float
    gpus: tuple[GpuSnapshot, ...] = ()
    jobs: tuple[JobSnapshot, ...] = ()
    power_budgets: tuple[PowerBudget, ...] = ()
    health: Health = Health()
    servers: tuple[ServerSnapshot, ...] = ()
