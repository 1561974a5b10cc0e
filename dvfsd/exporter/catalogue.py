"""Every metric: its name, its meaning, and where a snapshot holds its value.

A name that ends in `_total` is a counter. A value of None leaves the series out. Prometheus shows each
meaning by itself, so none may lean on the one before it.

A snapshot is the node's state after one cycle of the daemon. Work is tuned if dvfsd chose its clock, and
observed if dvfsd left it alone and only predicted a saving. A slowdown budget's measure says what it is a
share of: the GPU's busy time, or the job's run time.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from dvfsd import __version__
from dvfsd.config.records import Percentile, SlowdownOf, WorkClass
from dvfsd.engine.snapshot import GpuSnapshot, ServerSnapshot, Snapshot
from dvfsd.gpu.records import Counter, PowerFeatures
from dvfsd.jobs.records import JobKind
from dvfsd.ledger.records import JobSnapshot, Totals
from dvfsd.policy.records import PowerBudget
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import THROTTLE_BITS

HERTZ_PER_MHZ = 1e6
MAX_MODELS, MAX_MODEL_LENGTH = 16, 128  # A server names its own models, and must not swell the page.

Subject = TypeVar("Subject")
Series = Iterable[tuple[Mapping[str, str], float | None]]


class Metric(Struct, Generic[Subject], frozen=True):
    name: str
    meaning: str
    read: Callable[[Subject], float | Series | None]  # One value, or one for each set of further labels.


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _hertz(mhz: int | None) -> float | None:
    return None if mhz is None else mhz * HERTZ_PER_MHZ


def _if_metered(totals: Totals, joules: float) -> float | None:
    """These joules, or None if there has been no reading of energy. No GPU runs on zero joules."""
    return joules if totals.energy_j > 0 else None


def _gpu_info(gpu: GpuSnapshot) -> Series:
    terms, card = gpu.terms, gpu.terms.card
    counted = gpu.observation.energy_from_counter if gpu.observation else Counter.ENERGY in card.counters
    features = gpu.observation.power_features if gpu.observation else PowerFeatures()
    labels = {
        "name": card.name,
        "architecture": card.architecture,
        "board": card.board,
        "lever": terms.lever.value,
        "profile": terms.profile.name,
        "mode": terms.mode.value,
        "policy": terms.policy.value,
        "slowdown_of": terms.slowdown_of.value,
        "energy_source": "counter" if counted else "power",
        "baseline_source": gpu.estimate.effect.source.value,
        "power_profile": "" if features.profiles is None else ",".join(features.profiles) or "none",
        "power_smoothing": "" if features.smoothing is None else _flag(features.smoothing),
        "simulated": _flag(card.simulated),
    }
    return [(labels, 1)]


def _by_class(gpu: GpuSnapshot, read: Callable[[Totals], float | None]) -> Series:
    return [({"class": each.value}, read(gpu.class_totals.get(each, Totals()))) for each in WorkClass]


def _predicted(gpu: GpuSnapshot) -> Series:
    if not gpu.totals.observed_j:
        return []
    return [({"bound": "low"}, gpu.totals.predicted_low_j), ({"bound": "high"}, gpu.totals.predicted_high_j)]


def _predicted_by_measure(gpu: GpuSnapshot) -> Series:
    if gpu.totals.compared_j:
        yield {"slowdown_of": SlowdownOf.BUSY_TIME.value}, gpu.totals.predicted_busy_time_j
        yield {"slowdown_of": SlowdownOf.RUN_TIME.value}, gpu.totals.predicted_run_time_j


def _if_run_time(totals: Totals, measure: SlowdownOf, seconds: float) -> float | None:
    """These seconds, or None to leave the series out where there has never been a budget of run time."""
    return seconds if totals.run_s or measure is SlowdownOf.RUN_TIME else None


def _delay_doubts(gpu: GpuSnapshot) -> Series:
    for measure in SlowdownOf:
        if (work := gpu.totals.slowdown_in(measure)).tuned_s > 0:
            yield {"slowdown_of": measure.value, "side": "below"}, work.below_s
            yield {"slowdown_of": measure.value, "side": "above"}, work.above_s


def _saving_doubts(gpu: GpuSnapshot) -> Series:
    if gpu.totals.tuned_j:
        yield {"side": "below"}, gpu.totals.saved_below_j
        yield {"side": "above"}, gpu.totals.saved_above_j


def _throttles(seen: Observation) -> Series:
    if seen.throttles is None:
        return []
    return [({"reason": reason}, reason in seen.throttles) for reason in THROTTLE_BITS]


def _link_rates(seen: Observation) -> Series:
    for link, traffic in seen.links.items():
        yield {"link": link.value, "direction": "tx"}, traffic.tx_bytes_s
        yield {"link": link.value, "direction": "rx"}, traffic.rx_bytes_s


def _job_info(job: JobSnapshot) -> Series:
    """A job's labels. A pod's name is private, so it gets its UID, by which kube-state-metrics names it."""
    uid = job.job.id.removeprefix("pod-") if job.job.kind is JobKind.POD else ""
    return [({"kind": job.job.kind.value, "slowdown_of": job.slowdown_of.value, "uid": uid}, 1)]


def _server_info(server: ServerSnapshot) -> Series:
    models = sorted({model[:MAX_MODEL_LENGTH] for model in server.models})[:MAX_MODELS] or [""]
    return [({"engine": server.engine, "model": model}, 1) for model in models]


def _node_info(node: Snapshot) -> Series:
    simulated = any(gpu.terms.card.simulated for gpu in node.gpus)
    return [({"simulated": _flag(simulated), "schedule": node.health.schedule}, 1)]


GPU_UP = Metric[GpuSnapshot]("dvfsd_gpu_up", "1 while fresh samples arrive.", lambda gpu: gpu.up)

GPU_METRICS: tuple[Metric[GpuSnapshot], ...] = (
    GPU_UP,
    Metric(
        "dvfsd_gpu_info", "What the card is, how it is tuned, and where its figures come from.", _gpu_info
    ),
    Metric(
        "dvfsd_gpu_energy_joules_total",
        "Measured energy.",
        lambda gpu: _if_metered(gpu.totals, gpu.totals.energy_j),
    ),
    Metric(
        "dvfsd_gpu_baseline_energy_joules_total",
        "Estimated energy of the same work with no cap.",
        lambda gpu: _if_metered(gpu.totals, gpu.totals.baseline_j),
    ),
    Metric(
        "dvfsd_gpu_energy_saved_joules",
        "Baseline minus measured energy since the start; may be negative.",
        lambda gpu: _if_metered(gpu.totals, gpu.totals.saved_j),
    ),
    Metric("dvfsd_gpu_busy_seconds_total", "Time busy.", lambda gpu: gpu.totals.busy_s),
    Metric(
        "dvfsd_gpu_delay_seconds_total",
        "Estimated part of the busy time that caps added.",
        lambda gpu: gpu.totals.delay_s,
    ),
    Metric(
        "dvfsd_gpu_tuned_energy_joules_total",
        "Measured energy of the work whose clock dvfsd chose, which holds all of the saving.",
        lambda gpu: _if_metered(gpu.totals, gpu.totals.tuned_j),
    ),
    Metric(
        "dvfsd_gpu_tuned_busy_seconds_total",
        "Busy time of the work whose clock dvfsd chose, which holds all of the delay.",
        lambda gpu: gpu.totals.tuned_busy_s,
    ),
    Metric(
        "dvfsd_gpu_tuned_run_time_seconds_total",
        "Run time of the tuned work whose budget is of run time; absent until there is such a budget.",
        lambda gpu: _if_run_time(gpu.totals, gpu.terms.slowdown_of, gpu.totals.tuned_run_s),
    ),
    Metric(
        "dvfsd_gpu_run_time_delay_seconds_total",
        "Estimated run time that caps added to the work whose budget is of run time.",
        lambda gpu: _if_run_time(gpu.totals, gpu.terms.slowdown_of, gpu.totals.run_delay_s),
    ),
    Metric(
        "dvfsd_gpu_delay_doubt_seconds_total",
        "How far below and above the estimated delay the truth may lie, where the counters leave it open.",
        _delay_doubts,
    ),
    Metric(
        "dvfsd_gpu_saving_doubt_joules_total",
        "How far below and above the estimated saving the truth may lie, where the counters leave it open.",
        _saving_doubts,
    ),
    Metric(
        "dvfsd_gpu_host_delay_joules_total",
        "Estimated energy of the host during the delay; absent until host_watts_per_gpu is set.",
        lambda gpu: gpu.totals.host_delay_j or (0.0 if gpu.terms.host_w else None),
    ),
    Metric(
        "dvfsd_gpu_capped_seconds_total",
        "Time under a clock cap or power limit that dvfsd set.",
        lambda gpu: gpu.totals.capped_s,
    ),
    Metric(
        "dvfsd_gpu_gap_seconds_total",
        "Time with no readings, as while the daemon was stopped. It is in no class and no job.",
        lambda gpu: gpu.totals.gap_s,
    ),
    Metric(
        "dvfsd_gpu_class_seconds_total",
        "Time in each class of work.",
        lambda gpu: _by_class(gpu, lambda totals: totals.seconds),
    ),
    Metric(
        "dvfsd_gpu_class_energy_joules_total",
        "Measured energy in each class of work.",
        lambda gpu: _by_class(gpu, lambda totals: _if_metered(gpu.totals, totals.energy_j)),
    ),
    Metric(
        "dvfsd_gpu_predicted_saving_joules_total",
        "Range that control is predicted to save on work that was only observed; none of it was saved.",
        _predicted,
    ),
    Metric(
        "dvfsd_gpu_predicted_likely_saving_joules_total",
        "Saving that control is most likely to make on work that was only observed.",
        lambda gpu: gpu.totals.predicted_likely_j if gpu.totals.observed_j else None,
    ),
    Metric(
        "dvfsd_gpu_predicted_saving_by_measure_joules_total",
        "Likely saving on observed work with a budget of busy time, and with the same budget of run time. "
        "Where a latency target takes the budget's place, both are the saving under that target.",
        _predicted_by_measure,
    ),
    Metric(
        "dvfsd_gpu_observed_energy_joules_total",
        "Measured energy of the work that the prediction covers.",
        lambda gpu: gpu.totals.observed_j or None,
    ),
    Metric(
        "dvfsd_gpu_held_idle_energy_joules_total",
        "The part of that energy which went to a card that a process held idle.",
        lambda gpu: gpu.totals.held_idle_j if gpu.totals.observed_j else None,
    ),
    Metric(
        "dvfsd_gpu_predicted_deep_idle_saving_joules_total",
        "What deep idle might save of that part, beyond the predicted saving.",
        lambda gpu: gpu.totals.predicted_deep_idle_j if gpu.totals.observed_j else None,
    ),
    Metric(
        "dvfsd_gpu_no_signal_ratio",
        "Share of the observed busy time since the start with no usable signal of progress.",
        lambda gpu: gpu.totals.no_signal_s / busy_s if (busy_s := gpu.totals.observed_busy_s) else None,
    ),
    Metric(
        "dvfsd_gpu_work_model_scatter_ratio",
        "How far a second of observed work lies from the time that its counters predict.",
        lambda gpu: gpu.estimate.prediction.scatter if gpu.estimate.prediction else None,
    ),
    Metric(
        "dvfsd_gpu_slowdown_budget_ratio",
        "Slowdown budget in force, in the measure that dvfsd_gpu_info names; +Inf when unlimited.",
        lambda gpu: gpu.terms.slowdown_budget,
    ),
    Metric(
        "dvfsd_gpu_held", "1 while a hold keeps the card at full speed.", lambda gpu: bool(gpu.terms.hold)
    ),
    Metric(
        "dvfsd_gpu_link_capacity_bytes_per_second",
        "Capacity of each link in one direction.",
        lambda gpu: [
            ({"link": link.value}, rate) for link, rate in gpu.terms.card.link_capacity_bytes_s.items()
        ],
    ),
    Metric("dvfsd_gpu_clock_changes_total", "Changes of setting written.", lambda gpu: gpu.clock_changes),
    Metric(
        "dvfsd_gpu_write_failures_total",
        "Changes of setting that failed.",
        lambda gpu: gpu.write_failures,
    ),
    Metric(
        "dvfsd_gpu_other_owner",
        "1 while someone else seems to set the clock, and dvfsd leaves it alone.",
        lambda gpu: gpu.other_owner,
    ),
)

# These are served only while the GPU is up, since a stale reading would mislead.
READING_METRICS: tuple[Metric[Observation], ...] = (
    Metric("dvfsd_gpu_power_watts", "Measured power.", lambda seen: seen.power_w),
    Metric(
        "dvfsd_gpu_power_limit_watts", "Power limit that the card enforces.", lambda seen: seen.power_limit_w
    ),
    Metric(
        "dvfsd_gpu_power_cap_watts",
        "Power limit that dvfsd set; absent with none.",
        lambda seen: seen.setting.power_limit_w,
    ),
    Metric(
        "dvfsd_gpu_workload_class",
        "1 for the present class of work, 0 for the others.",
        lambda seen: [({"class": each.value}, each is seen.work_class) for each in WorkClass],
    ),
    Metric("dvfsd_gpu_sm_clock_hertz", "Observed SM clock.", lambda seen: _hertz(seen.sm_mhz)),
    Metric(
        "dvfsd_gpu_clock_cap_hertz",
        "Requested ceiling on the SM clock; absent with no cap.",
        lambda seen: _hertz(seen.setting.cap_mhz),
    ),
    Metric("dvfsd_gpu_memory_clock_hertz", "Observed memory clock.", lambda seen: _hertz(seen.mem_mhz)),
    Metric(
        "dvfsd_gpu_memory_clock_cap_hertz",
        "Memory clock that dvfsd has locked; absent except in deep idle.",
        lambda seen: _hertz(seen.setting.memory_mhz),
    ),
    Metric("dvfsd_gpu_temperature_celsius", "Temperature of the GPU.", lambda seen: seen.temp_c),
    Metric("dvfsd_gpu_throttled", "1 for each reason that holds the clock down.", _throttles),
    Metric("dvfsd_gpu_link_bytes_per_second", "Traffic on each link.", _link_rates),
)

JOB_METRICS: tuple[Metric[JobSnapshot], ...] = (
    Metric(
        "dvfsd_job_energy_joules_total",
        "The job's part of its GPUs' measured energy.",
        lambda job: _if_metered(job.totals, job.totals.energy_j),
    ),
    Metric(
        "dvfsd_job_baseline_energy_joules_total",
        "Estimated energy of the job's work with no cap.",
        lambda job: _if_metered(job.totals, job.totals.baseline_j),
    ),
    Metric(
        "dvfsd_job_busy_seconds_total",
        "The job's part of its GPUs' busy time.",
        lambda job: job.totals.busy_s,
    ),
    Metric(
        "dvfsd_job_delay_seconds_total",
        "Estimated part of the job's busy time that caps added.",
        lambda job: job.totals.delay_s,
    ),
    Metric(
        "dvfsd_job_run_time_seconds_total",
        "The job's run time under a budget of run time, summed over the GPUs that it worked on.",
        lambda job: _if_run_time(job.totals, job.slowdown_of, job.totals.run_s),
    ),
    Metric(
        "dvfsd_job_run_time_delay_seconds_total",
        "Estimated part of the job's run time that caps added.",
        lambda job: _if_run_time(job.totals, job.slowdown_of, job.totals.run_delay_s),
    ),
    Metric(
        "dvfsd_job_slowdown_budget_ratio",
        "The job's slowdown budget, in the measure that dvfsd_job_info names; +Inf when unlimited.",
        lambda job: job.slowdown_budget,
    ),
    Metric(
        "dvfsd_job_info",
        "Whether it is a Slurm job, a pod or a process tree, a pod's UID, and the measure of its budget.",
        _job_info,
    ),
)


def _percentile_labels(target: Percentile) -> dict[str, str]:
    return {"latency": target.latency.value, "percentile": f"{target.percent:g}"}


SERVER_METRICS: tuple[Metric[ServerSnapshot], ...] = (
    Metric(
        "dvfsd_server_up", "1 while the server can be measured and its GPUs are known.", lambda each: each.up
    ),
    Metric(
        "dvfsd_server_info", "The server's engine, with a series for each model that it serves.", _server_info
    ),
    Metric(
        "dvfsd_server_gpu_info",
        "A series for each of its GPUs, with that card's uuid as a label.",
        lambda each: [({"uuid": uuid}, 1) for uuid in each.uuids],
    ),
    Metric(
        "dvfsd_server_latency_seconds",
        "Mean over the last minute, of the slowest model, engine or priority; absent with no requests.",
        lambda each: [({"latency": key.value}, mean_s) for key, mean_s in each.means_s.items()],
    ),
    Metric(
        "dvfsd_server_latency_target_seconds",
        "The target for the server's mean latency.",
        lambda each: [({"latency": key.value}, target_s) for key, target_s in each.server.targets_s.items()],
    ),
    Metric(
        "dvfsd_server_late_ratio",
        "Share of requests or tokens over a percentile's target, in its window; absent with no requests.",
        lambda each: [(_percentile_labels(key), tail.late_share) for key, tail in each.tails.items()],
    ),
    Metric(
        "dvfsd_server_late_target_ratio",
        "Share of requests or tokens that a percentile's target allows to be late.",
        lambda each: [(_percentile_labels(key), key.allowed_share) for key in each.server.percentiles],
    ),
    Metric("dvfsd_server_queued_requests", "Requests that wait to start.", lambda each: each.waiting),
    Metric(
        "dvfsd_server_token_energy_joules",
        "Measured energy of the server's GPUs per generated token, over the last minute.",
        lambda each: each.token_j,
    ),
)

POWER_BUDGET_METRICS: tuple[Metric[PowerBudget], ...] = (
    Metric("dvfsd_power_budget_watts", "Power that a group of GPUs shares.", lambda budget: budget.limit_w),
)

NODE_METRICS: tuple[Metric[Snapshot], ...] = (
    Metric("dvfsd_build_info", "The version of dvfsd.", lambda _: [({"version": __version__}, 1)]),
    Metric("dvfsd_node_info", "Whether the node is simulated, and the schedule window in force.", _node_info),
    Metric(
        "dvfsd_config_info",
        "A hash of the configuration in force.",
        lambda node: [({"hash": node.health.config_hash}, 1)],
    ),
    Metric("dvfsd_config_valid", "0 after a reload was refused.", lambda node: node.health.config_valid),
    Metric(
        "dvfsd_driver_up",
        "1 while the NVIDIA driver is open.",
        lambda node: not (node.health.driver_problem or node.health.detached),
    ),
    Metric("dvfsd_detached", "1 while a hold has let go of the driver.", lambda node: node.health.detached),
    Metric(
        "dvfsd_history_up", "0 while history cannot be written.", lambda node: not node.health.history_problem
    ),
    Metric(
        "dvfsd_history_lost_joules_total",
        "Energy that history could not keep, or added to a file that was then damaged or removed.",
        lambda node: node.health.history_losses.lost_j,
    ),
    Metric(
        "dvfsd_history_pruned_joules_total",
        "Energy dropped from history for its age.",
        lambda node: node.health.history_losses.pruned_j,
    ),
    Metric(
        "dvfsd_history_merged_entries_total",
        "Entries whose energy history kept without their cap or job, to save memory.",
        lambda node: node.health.history_losses.merged_entries,
    ),
    Metric(
        "dvfsd_history_lost_records_total",
        "Jobs' records that an epilog could not add to jobs.jsonl.",
        lambda node: node.health.lost_job_records,
    ),
    Metric(
        "dvfsd_pending_restores",
        "Journalled settings that could not be undone yet.",
        lambda node: node.health.pending_restores,
    ),
    Metric(
        "dvfsd_policy_errors_total",
        "Faults in the policy. Each leaves one job with no cap.",
        lambda node: node.health.policy_errors,
    ),
    Metric("dvfsd_loop_lag_seconds", "How late the control loop runs.", lambda node: node.health.loop_lag_s),
    Metric("dvfsd_loop_cycles_total", "Cycles of the control loop.", lambda node: node.health.cycles),
)
