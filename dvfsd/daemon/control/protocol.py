"""What passes through the control socket: one line of JSON each way, then the connection closes.

A GPU's baseline is the estimated energy of the same work with no clock cap, and its delay is the busy time
that caps added. A slowdown's measure says what it is a share of: the GPU's busy time, or the job's run time.
"""

from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.base.versioned import NewerFormat, Unreadable, decode_versioned
from dvfsd.config.records import Latency, Mode, SlowdownOf, WorkClass
from dvfsd.gpu.records import Lever
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.ledger.records import JobSnapshot

FORMAT = 1

Body = TypeVar("Body")


class Command(Struct, frozen=True, tag_field="command", forbid_unknown_fields=True):
    pass


class StatusRequest(Command, frozen=True, tag="status"):
    pass


class HoldRequest(Command, frozen=True, tag="hold"):
    """Asks for full speed on some GPUs or for a job. With neither, it covers the whole node."""

    gpus: tuple[str, ...] = ()  # Indices or UUIDs.
    job_id: str | None = None
    for_s: float | None = None
    reason: str = ""
    detach: bool = False  # The daemon also lets go of the NVIDIA driver, for an upgrade, reset or MIG change.
    own: bool = False  # The hold is the calling process's, not the operator's, and ends with it.
    lend: bool = False  # The calling process will change the GPUs' settings itself.


class ResumeRequest(Command, frozen=True, tag="resume"):
    gpus: tuple[str, ...] = ()
    job_id: str | None = None
    own: bool = False


class JobStartRequest(Command, frozen=True, tag="job_start"):
    announcement: Announcement


class JobEndRequest(Command, frozen=True, tag="job_end"):
    job_id: str


class RecordLostRequest(Command, frozen=True, tag="record_lost"):
    """Says that an epilog could not store its job's record.

    The daemon logs that, since the next epilog overwrites this one's own log.
    """

    job_id: str
    why: str


class ReloadRequest(Command, frozen=True, tag="reload"):
    pass


Request = (
    StatusRequest
    | HoldRequest
    | ResumeRequest
    | JobStartRequest
    | JobEndRequest
    | RecordLostRequest
    | ReloadRequest
)


class Done(Struct, frozen=True):
    warning: str = ""


class Resumed(Done, frozen=True):
    was_held: bool = True


class JobEnded(Struct, frozen=True):
    job: JobSnapshot | None  # None if no daemon saw it on a GPU.
    simulated: bool
    daemon_start_wall_s: float  # A job that was announced before this has only a partial record.
    state_dir: str  # The daemon's state_dir, which the configuration file may no longer give.
    warning: str = ""  # Names any GPU that was not seen to reach full speed in time.


class ShareRange(Struct, frozen=True):
    low: float
    high: float


class PodStatus(Struct, frozen=True):
    job_id: str
    namespace: str
    pod: str


class GpuStatus(Struct, frozen=True, rename={"work_class": "class"}):
    """One GPU's status.

    Its sums cover the time since the daemon started. A saving or a slowdown covers the part of that time in
    mode control, and a prediction covers the part that was only observed.
    """

    index: int
    up: bool
    reason: str  # Why it has this clock, or why it is down.
    uuid: str | None = None  # A GPU that has never answered has only an index.
    name: str | None = None
    mode: Mode | None = None
    lever: Lever | None = None  # The driver's control by which dvfsd lowers its clock or power.
    work_class: WorkClass | None = None
    job_ids: tuple[str, ...] = ()
    sm_clock_mhz: int | None = None
    clock_cap_mhz: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    baseline_energy_joules: float | None = None
    busy_seconds: float | None = None
    delay_seconds: float | None = None
    saving_ratio: float | None = None
    slowdown_ratio: float | None = None
    # Each of these is set only if the counters leave that figure open by more than a point.
    saving_range_ratio: ShareRange | None = None
    slowdown_range_ratio: ShareRange | None = None
    predicted_saving_ratio: ShareRange | None = None
    cause: str | None = None  # The reason in a word or two.
    pods: tuple[PodStatus, ...] = ()
    slowdown_budget_ratio: float | None = None  # None when it is unlimited.
    slowdown_of: SlowdownOf | None = None  # The measure of the budget, the slowdown and the prediction.
    # The slowdown of earlier work whose budget was in the other measure.
    other_slowdown_ratio: float | None = None
    other_slowdown_range_ratio: ShareRange | None = None
    # The part of delay_seconds that overlapped the host's work, and so added no run time.
    hidden_delay_seconds: float | None = None
    # How far below and above the truth may lie, for the rest of delay_seconds and for the energy saved.
    delay_below_seconds: float | None = None
    delay_above_seconds: float | None = None
    saved_below_joules: float | None = None
    saved_above_joules: float | None = None
    # The likely share of energy saved if the budget were of busy time, and if it were of run time.
    predicted_busy_time_saving_ratio: float | None = None
    predicted_run_time_saving_ratio: float | None = None
    slowdown_budget_ignored: bool = False  # The fixed policy ignores the budget.
    slowdown_budget_replaced: bool = False  # A latency target takes the budget's place.
    # A budget of run time was asked for, but the setting `latency_sensitive` makes it one of busy time.
    run_time_overridden: bool = False
    # The driver refused to lock the memory clock. So the card has no deep idle, in which an idle card's
    # memory and SM clocks are locked at their lowest.
    memory_lock_refused: bool = False


class HoldStatus(Struct, frozen=True):
    uuid: str | None
    job_id: str | None
    reason: str
    remaining_seconds: float | None
    detach: bool
    owner_pid: int | None  # The pid of the command that has the hold, or None for the operator.


class LatencyStatus(Struct, frozen=True):
    latency: Latency
    mean_seconds: float | None  # The mean over the last minute.
    target_seconds: float | None


class PercentileStatus(Struct, frozen=True):
    latency: Latency
    percentile: float
    target_seconds: float
    # These three are None with no requests in the last minute.
    edge_seconds: float | None  # The highest bucket edge of the server's histogram within the target.
    late_ratio: float | None  # The share of requests or tokens that took longer than that edge.
    window_count: int | None  # The number of requests or tokens that `late_ratio` is a share of.
    advice: str | None


class ServerStatus(Struct, frozen=True):
    """An inference server whose latencies the daemon reads from its page of metrics."""

    url: str
    up: bool  # It can be measured and its GPUs are known, so its targets apply.
    engine: str | None  # The server's software, such as vLLM, once its metrics have shown which it is.
    gpus: tuple[int, ...]
    latencies: tuple[LatencyStatus, ...]
    joules_per_token: float | None
    percentiles: tuple[PercentileStatus, ...] = ()
    name: str = ""  # The name that it has in dvfsd's metrics.


class Status(Struct, frozen=True):
    version: str
    simulated: bool
    gpus: tuple[GpuStatus, ...]
    holds: tuple[HoldStatus, ...] = ()
    schedule: str | None = None  # The name of the configured span of the week that is in force, if any.
    problems: tuple[str, ...] = ()
    servers: tuple[ServerStatus, ...] = ()
    withheld: bool = False  # Something private was left out, since the caller may not read it.


class Envelope(Struct, Generic[Body], frozen=True, omit_defaults=True):
    format: int
    body: Body | None = None
    error: str = ""
    exit_status: int = 0


def server_title(name: str, url: str) -> str:
    """How a server is called in status and in its problems."""
    return f"{name} at {url}" if name else url


def encode(body: Struct | DvfsdError) -> bytes:
    if isinstance(body, DvfsdError):
        envelope = Envelope[Struct](FORMAT, error=str(body), exit_status=body.exit_status)
    else:
        envelope = Envelope(FORMAT, body)
    return msgspec.json.encode(envelope) + b"\n"


def decode(line: bytes, envelope_type: type[Envelope[Body]]) -> Envelope[Body]:
    try:
        return decode_versioned(line, envelope_type, FORMAT)
    except NewerFormat as error:
        raise DvfsdError(
            f"a control message has format {error.found}, not {FORMAT}: the command and the daemon are of "
            "different versions. Restart the daemon."
        ) from error
    except Unreadable as error:
        raise DvfsdError(f"cannot read a control message: {error}") from error
