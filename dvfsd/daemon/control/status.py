"""From the daemon's own records to the small, stable form in which it reports them.

A GPU is tuned in mode control. In mode observe it is left alone, and its saving is only predicted. Its
baseline is the estimated energy of the same work with no cap. A server's percentile target is judged by the
highest bucket edge of its latency histogram that is within the target.
"""

import math
import re
from collections.abc import Iterable

from msgspec.structs import replace

from dvfsd import __version__
from dvfsd.config.records import Latency, Mode, Percentile, Server, SlowdownOf
from dvfsd.config.values import format_latency
from dvfsd.daemon.control.protocol import (
    GpuStatus,
    HoldStatus,
    LatencyStatus,
    PercentileStatus,
    PodStatus,
    ServerStatus,
    ShareRange,
    Status,
    server_title,
)
from dvfsd.engine.holds import Hold
from dvfsd.engine.snapshot import GpuSnapshot, ServerSnapshot, Snapshot
from dvfsd.estimate.ranges import Ranged
from dvfsd.gpu.records import Lever
from dvfsd.ledger.records import Totals
from dvfsd.policy.predict import saving_range

LEAST_J = 1.0  # No saving is given for a smaller baseline, since it would show only rounding.
RELOAD_REFUSED = "the last reload was refused, so the old configuration applies"


def node_status(
    snapshot: Snapshot, holds: Iterable[Hold], reload_problem: str, now_s: float, *, simulated: bool
) -> Status:
    health = snapshot.health
    unopened = (
        GpuStatus(index, False, f"Down: {why}", cause="down") for index, why in health.unopened_gpus.items()
    )
    return Status(
        version=__version__,
        simulated=simulated,
        gpus=tuple(sorted([*map(_gpu_status, snapshot.gpus), *unopened], key=lambda gpu: gpu.index)),
        holds=tuple(_hold_status(hold, now_s) for hold in holds if not hold.lapsed(now_s)),
        schedule=health.schedule or None,
        problems=_problems(snapshot, reload_problem),
        servers=tuple(_server_status(server, snapshot.gpus) for server in snapshot.servers),
    )


def without_private(status: Status, snapshot: Snapshot) -> Status:
    """The status that any user may see. Problems are made vague where they could quote what is private."""
    health = snapshot.health
    problems = (
        *_card_and_disk_problems(snapshot),
        "" if health.config_valid else f"{RELOAD_REFUSED}.",
        health.pods_problem and "the Kubernetes API cannot be followed.",
        "a server is not tuned to its target." if any(each.problem for each in snapshot.servers) else "",
    )
    gpus = tuple(replace(gpu, pods=()) for gpu in status.gpus)
    public = replace(status, gpus=gpus, servers=(), problems=tuple(filter(None, problems)))
    return replace(public, withheld=public != status)


def summary(snapshot: Snapshot) -> str:
    """The one line that `systemctl status` shows."""
    health = snapshot.health
    if health.driver_problem:
        return "Waiting for the NVIDIA driver"
    if health.detached:
        return "Detached from the NVIDIA driver until `dvfsd resume`"
    up = [gpu for gpu in snapshot.gpus if gpu.up]
    controlled = sum(gpu.terms.mode is Mode.CONTROL for gpu in up)
    down = len(snapshot.gpus) - len(up) + len(health.unopened_gpus)
    refused = "" if health.config_valid else "; the last reload was refused"
    return f"GPUs: {controlled} controlled, {len(up) - controlled} observed, {down} down{refused}"


def without_target(server: Server, problem: str) -> str:
    """The sentence on an inference server whose problem keeps its latency target from being used."""
    outcome = "is not tuned to its target, so its GPUs, if known, get full speed"
    called = server_title(server.name, server.url)
    return f"the server {called} {outcome}: {problem}"


def cause_of(problem: str) -> str:
    """A GPU's problem without its number, to tell when several GPUs have the same one."""
    return re.sub(r"GPU \d+", "the GPU", problem)


def _gpu_status(gpu: GpuSnapshot) -> GpuStatus:
    card, totals = gpu.terms.card, gpu.totals
    now = gpu.observation if gpu.up else None
    # An observed GPU has no saving, not a saving of zero, unless it was controlled earlier.
    tuned = gpu.terms.mode is Mode.CONTROL or totals.capped_s > 0
    controlled, measure = _less_observed(totals), gpu.terms.slowdown_of
    # This is the observed energy that has a prediction both for a budget of busy time and for one of run
    # time.
    compared_j = totals.compared_j if gpu.terms.mode is Mode.OBSERVE else 0.0
    if now and gpu.problem and gpu.decision and now.setting != gpu.decision.setting:
        reason, cause = "The setting that dvfsd chose is not in force, since a write failed.", "write_failed"
    elif gpu.up and gpu.decision:
        reason, cause = gpu.decision.reason, gpu.decision.cause
    else:
        reason = f"Down: {gpu.problem}" if gpu.problem else "No sample has arrived yet."
        cause = "down"
    return GpuStatus(
        index=card.index,
        up=gpu.up,
        reason=reason,
        cause=cause,
        uuid=card.uuid,
        name=card.name,
        mode=gpu.terms.mode,
        lever=gpu.terms.lever,
        work_class=now.work_class if now else None,
        job_ids=tuple(job.id for job in now.jobs or ()) if now else (),
        pods=tuple(
            PodStatus(job_id, labels["namespace"], labels["pod"])
            for job_id, labels in gpu.terms.job_labels.items()
            if "pod" in labels
        ),
        sm_clock_mhz=now.sm_mhz if now else None,
        clock_cap_mhz=now.setting.cap_mhz if now else None,
        power_watts=now.power_w if now else None,
        power_limit_watts=now.power_limit_w if now else None,
        energy_joules=totals.energy_j,
        baseline_energy_joules=totals.baseline_j,
        busy_seconds=totals.busy_s,
        delay_seconds=totals.delay_s,
        saving_ratio=controlled.saved_j / controlled.baseline_j
        if tuned and controlled.baseline_j > LEAST_J
        else None,
        slowdown_ratio=(controlled.slowdown_in(measure).ratio or 0.0) if tuned else None,
        saving_range_ratio=_open_range(controlled.ranged_saving()),
        slowdown_range_ratio=_open_range(controlled.slowdown_in(measure).ranged()),
        slowdown_budget_ratio=gpu.terms.slowdown_budget if gpu.terms.slowdown_budget < math.inf else None,
        slowdown_of=measure,
        slowdown_budget_ignored=gpu.terms.policy.ignores_budget(
            latency_sensitive=gpu.terms.latency_sensitive
        ),
        slowdown_budget_replaced=_target_replaces_budget(gpu),
        run_time_overridden=gpu.terms.run_time_asked and gpu.terms.latency_sensitive,
        memory_lock_refused=Lever.MEMORY_LOCK in gpu.refused,
        other_slowdown_ratio=controlled.slowdown_in(measure.other).ratio or None,
        other_slowdown_range_ratio=_open_range(controlled.slowdown_in(measure.other).ranged()),
        hidden_delay_seconds=totals.hidden_delay_s,
        delay_below_seconds=totals.added_run_below_s,
        delay_above_seconds=totals.added_run_above_s,
        saved_below_joules=totals.saved_below_j,
        saved_above_joules=totals.saved_above_j,
        predicted_busy_time_saving_ratio=totals.predicted_busy_time_j / compared_j if compared_j else None,
        predicted_run_time_saving_ratio=totals.predicted_run_time_j / compared_j if compared_j else None,
        predicted_saving_ratio=_predicted(totals, measure) if compared_j else None,
    )


def _target_replaces_budget(gpu: GpuSnapshot) -> bool:
    """Whether a server's latency target limits the GPU's slowdown in place of its budget.

    In mode control, the engine has then made the budget infinite. An observed GPU keeps its budget, and only
    its prediction goes by the target.
    """
    terms = gpu.terms
    predicted_by_target = terms.mode is Mode.OBSERVE and not terms.latency_sensitive
    return terms.serving is not None and (predicted_by_target or terms.slowdown_budget == math.inf)


def _less_observed(totals: Totals) -> Totals:
    """The totals without observed time, or a week of observing would hide what `control` has saved since."""
    return replace(
        totals,
        energy_j=totals.energy_j - totals.observed_j,
        baseline_j=totals.baseline_j - totals.observed_j,
        busy_s=totals.busy_s - totals.observed_busy_s,
        run_s=totals.tuned_run_s,
        run_busy_s=totals.tuned_run_busy_s,
    )


def _open_range(share: Ranged | None) -> ShareRange | None:
    return ShareRange(share.low, share.high) if share and not share.is_known else None


def _predicted(totals: Totals, measure: SlowdownOf) -> ShareRange:
    """The saving on all of the observed work under this measure, whichever was in force at the time."""
    likely_j = totals.predicted_run_time_j if measure is SlowdownOf.RUN_TIME else totals.predicted_busy_time_j
    return ShareRange(*saving_range(likely_j / totals.compared_j))


def _hold_status(hold: Hold, now_s: float) -> HoldStatus:
    remaining_s = None if hold.until_s is None else max(hold.until_s - now_s, 0.0)
    return HoldStatus(hold.uuid, hold.job_id, hold.reason, remaining_s, hold.detach, hold.owner_pid)


def _server_status(server: ServerSnapshot, gpus: Iterable[GpuSnapshot]) -> ServerStatus:
    means_s, targets_s = server.means_s, server.server.targets_s
    known = (latency for latency in Latency if latency in means_s or latency in targets_s)
    return ServerStatus(
        url=server.server.url,
        name=server.server.name,
        up=server.up,
        engine=server.engine or None,
        gpus=tuple(gpu.terms.card.index for gpu in gpus if gpu.terms.card.uuid in server.uuids),
        latencies=tuple(LatencyStatus(each, means_s.get(each), targets_s.get(each)) for each in known),
        joules_per_token=server.token_j,
        percentiles=tuple(_percentile_status(each, server) for each in server.server.percentiles),
    )


def _percentile_status(target: Percentile, server: ServerSnapshot) -> PercentileStatus:
    named = target.latency, target.percent, target.seconds
    if (tail := server.tails.get(target)) is None:
        return PercentileStatus(*named, None, None, None, None)
    edge_s = _edge_s(target, server)
    advice = _edge_advice(server) if edge_s < target.seconds else None
    return PercentileStatus(*named, edge_s, tail.late_share, round(tail.count), advice)


def _edge_s(target: Percentile, server: ServerSnapshot) -> float:
    """The bucket edge that stands for a target, rounded so that one on the target compares equal to it."""
    return float(f"{server.tails[target].edge_s:.6g}")


def _edge_advice(server: ServerSnapshot) -> str:
    """One piece of advice for all of the server's targets that lie between two bucket edges."""
    between = dict.fromkeys(
        f"{format_latency(target.seconds)} {target.latency.words}"
        for target in server.server.percentiles
        if target in server.tails and _edge_s(target, server) < target.seconds
    )
    return (
        f"{' and '.join(between)} {'lies' if len(between) == 1 else 'each lie'} between two bucket edges, "
        f"so the lower one counts. Add an edge there {server.how_to_add_an_edge}."
    )


def _problems(snapshot: Snapshot, reload_problem: str) -> tuple[str, ...]:
    problems = (
        *_card_and_disk_problems(snapshot),
        reload_problem and f"{RELOAD_REFUSED}: {reload_problem}",
        snapshot.health.pods_problem,
        *(without_target(each.server, each.problem) for each in snapshot.servers if each.problem),
    )
    return tuple(filter(None, problems))


def _card_and_disk_problems(snapshot: Snapshot) -> tuple[str, ...]:
    health = snapshot.health
    return (
        health.driver_problem,
        "some settings could not be undone yet; they are retried." if health.pending_restores else "",
        health.history_problem and f"history is not being kept: {health.history_problem}",
        *_write_problems(snapshot.gpus),
    )


def _write_problems(gpus: Iterable[GpuSnapshot]) -> list[str]:
    indices: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.up and gpu.problem:
            indices.setdefault(cause_of(gpu.problem), []).append(str(gpu.terms.card.index))
    return [f"GPU {', '.join(sharing)}: {cause}" for cause, sharing in indices.items()]
