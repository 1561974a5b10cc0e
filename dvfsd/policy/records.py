"""What the policy is allowed to do, and what it decides.

A cap is an upper limit on the SM clock, and a lever is the driver's control that sets it. A profile holds the
clocks and curves for a card's model. `control` is the mode that sets caps, while `observe` only reads. The
ledger keeps the totals of energy saved and delay caused. Deep idle lowers an idle card's memory clock too.
"""

import math
from collections.abc import Mapping
from enum import Enum

from msgspec import Struct

from dvfsd.config.records import (
    Latency,
    Mode,
    PolicyName,
    Profile,
    SlowdownOf,
)
from dvfsd.estimate.records import Effect, Load, Traffic
from dvfsd.gpu.records import (
    Card,
    Lever,
    Setting,
)
from dvfsd.jobs.records import Run


class FloorCause(str, Enum):
    """Why an inference server's clock may go no lower."""

    TARGET = "latency_target"
    MISSED = "latency_missed"
    QUEUE = "queue"
    UNMEASURED = "latency_unmeasured"
    OVERDRAWN = "latency_debt"  # More requests have been late than a percentile allows so far.
    FEW_REQUESTS = "few_requests"  # Too few have been seen to judge a percentile.


class ClockFloor(Struct, frozen=True):
    """The lowest clock that an inference server's latency targets allow now."""

    ratio: float  # A share of the card's top clock, so 1 is full speed.
    cause: FloorCause
    latency: Latency  # The latency that is nearest to its target.
    target_s: float
    percent: float | None = None  # None if that target is for the mean.


class Serving(Struct, frozen=True):
    """What is known of the inference server on a GPU."""

    traffic: Traffic
    # Its latency as a share of its tightest target. It is 1 if the server is not known to have room.
    used: float
    load: Load = Load()


class Terms(Struct, frozen=True):
    """What the policy may do with one GPU now, once every layer of settings has had its say."""

    card: Card
    profile: Profile
    lever: Lever
    mode: Mode = Mode.OBSERVE
    policy: PolicyName = PolicyName.ADAPTIVE
    slowdown_budget: float = 0.05  # Infinite when unlimited.
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME
    latency_sensitive: bool = False
    # Some of its work asked for a budget of run time. `slowdown_of` still stays busy time, the stricter
    # measure, if any other budget is of busy time or the work is latency-sensitive.
    run_time_asked: bool = False
    tune_graphics: bool = False
    deep_idle_after_s: float = math.inf  # Infinite when deep idle is off.
    deep_idle_barred: bool = False  # Its work cannot bear the delay, or the card has refused a memory lock.
    host_w: float = 0.0  # This GPU's share of the host's power, which a longer run also costs.
    hold: str = ""  # Why it must run at full speed, if it must: a clause such as "held by the operator".
    untuned_by_choice: bool = False  # The hold is a standing choice, so what tuning would save is predicted.
    serving: Serving | None = None  # If a server with a target runs here, even if it is only observed.
    clock_floor: ClockFloor | None = None
    team: str = ""  # GPUs with the same non-empty team run one job, and share its slowdown budget.
    # Nodes with the same key lift their caps at the same moments, to measure a job that spans them. It is the
    # job's cluster-wide id, or else the configured `sync_group`.
    sync_key: str = "default"
    spans_nodes: bool = False  # True only when that is known.
    job_labels: Mapping[str, Mapping[str, str]] = {}  # By job id: its account and the like, for history.
    job_runs: Mapping[str, Run] = {}  # By job id, the run of each job that a prolog announced.


class PowerBudget(Struct, frozen=True):
    """A bound on the sum of these GPUs' power limits."""

    name: str
    uuids: frozenset[str]
    limit_w: float


class Prediction(Struct, frozen=True):
    """What `control` might save on work that is only observed, as shares of its energy."""

    low_share: float
    likely_share: float
    high_share: float
    signal_share: float  # The share of the busy time in which the policy could measure this work's progress.
    scatter: float | None = None  # The relative noise in one busy second, about the fitted model of time.
    # The likely saving with a budget of busy time, and of run time. `likely_share` is for the one in force.
    busy_time_share: float = 0.0
    run_time_share: float = 0.0


class Estimate(Struct, frozen=True):
    """What the ledger needs to know of one observation, beyond what was measured."""

    effect: Effect = Effect()
    prediction: Prediction | None = None  # Only for work that is left alone by the operator's choice.
    tuned: bool = False  # dvfsd chose the clock, even if it chose full speed.
    deep_idle: bool = False  # The effect is that of deep idle, which outlasts its setting by one poll.
    held_idle: bool = False  # A process holds the GPU, and has paused for longer than a running job does.
    deep_idle_share: float = 0.0  # The share of the energy that deep idle might save beyond the prediction.


class Decision(Struct, frozen=True):
    setting: Setting  # Always full speed for a GPU that is only observed.
    reason: str  # One sentence.
    cause: str = ""  # The reason as one of a few fixed words, for logs and history to group by.


class TailSnapshot(Struct, frozen=True):
    """How a percentile target for latency fares in the server's worst stream.

    A stream is the requests whose metrics have one set of labels.
    """

    late_share: float  # The share of the requests or tokens that took longer than `edge_s`.
    count: float  # The number of requests or tokens in its window.
    edge_s: float  # The edge of the histogram bucket that stands for the target.
