"""The layout of `dvfsd status`: a row for each GPU, and below the rows whatever does not fit in one.

A GPU's reason is a sentence on why it has its clock, and its cause is the same in a word or two. Its budget
is the slowdown allowed, as a share of busy time or of run time. A hold keeps it at full speed.
"""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import groupby
from operator import mul
from os import terminal_size

from dvfsd.base.access import GROUP
from dvfsd.base.text import printable
from dvfsd.cli.common import format_percent, format_table, rounded_share
from dvfsd.config.records import Mode, WorkClass
from dvfsd.config.values import format_budget, format_latency
from dvfsd.daemon.control.protocol import (
    GpuStatus,
    HoldStatus,
    LatencyStatus,
    PercentileStatus,
    ServerStatus,
    ShareRange,
    Status,
    server_title,
)

HEADER = ("GPU", "CLASS", "MHZ", "WATTS", "SAVED", "SLOWER", "REASON")
SHORT_CLASSES = {WorkClass.COMMUNICATION: "comm"}  # At 80 columns, the reason needs the room.
WITHHELD = f"Only root and the group {GROUP} are shown pods, servers and the causes of some problems."
PROMPT_LINES = 1  # The shell's next prompt must not push the title off the screen.


def render(node: Status, screen: terminal_size | None = None) -> str:
    """The status as text that fits the screen. With no screen, as in a pipe, nothing is wrapped or cut."""
    table, explained_below = _table(node.gpus, screen)
    # These are always shown, even if the screen must scroll.
    notices = [
        _legend(node),
        _budgets(node.gpus),
        *_budget_caveats(node.gpus),
        *(f"Problem: {problem}" for problem in node.problems),
    ]
    # These come most urgent first, as a small screen loses the last of them.
    details = [
        *_reasons(gpu for gpu in explained_below if not gpu.up),
        *_holds(node),
        *(line for server in node.servers if server.up for line in _server(server)),
        *_forecasts(node.gpus),
        *_other_slowdowns(node.gpus),
        *_reasons(gpu for gpu in explained_below if gpu.up),
        *_pods(node.gpus),
        *([WITHHELD] if node.withheld else []),
    ]
    lines = [*_wrapped([_title(node)], screen), *table, *_wrapped(notices, screen)]
    if screen:
        details = _fitting(details, screen, screen.lines - PROMPT_LINES - len(lines))
    return "\n".join([*lines, *_wrapped(details, screen)])


def _table(gpus: Sequence[GpuStatus], screen: terminal_size | None) -> tuple[list[str], list[GpuStatus]]:
    """The table, and the GPUs whose rows give only a cause, since their reasons are shared or too long."""
    if not gpus:
        return [], []
    # rich lays out every column but the last. Whether a reason fits depends on the width of the others, and
    # rich could only wrap or cut one that does not, whereas this puts the short cause in its place.
    header, *rows = format_table(HEADER, ((*_cells(gpu), "") for gpu in gpus)).splitlines()
    indent, uses = header.index(HEADER[-1]), Counter(gpu.reason for gpu in gpus)
    lines, explained_below = [header], []
    for gpu, row in zip(gpus, rows, strict=True):
        line = row.ljust(indent) + printable(gpu.reason)
        if uses[gpu.reason] > 1 or (screen and len(line) > screen.columns):
            line = row.ljust(indent) + printable(gpu.cause or "-").replace("_", " ")
            explained_below.append(gpu)
        lines.append(line)
    return lines, explained_below


def _reasons(gpus: Iterable[GpuStatus]) -> list[str]:
    """Each reason once, starting with those that explain the most GPUs."""
    sharing: dict[str, list[int]] = {}
    for gpu in gpus:
        sharing.setdefault(gpu.reason, []).append(gpu.index)
    by_reach = sorted(sharing, key=lambda reason: -len(sharing[reason]))
    return [f"{_named(sharing[reason])}: {reason}" for reason in by_reach]


def _fitting(details: list[str], screen: terminal_size, room_lines: int) -> list[str]:
    """As many whole details as fit, then a line on how to see the others."""
    if len(_wrapped(details, screen)) <= room_lines:
        return details
    shown: list[str] = []
    for detail in details:
        if len(_wrapped([*shown, detail], screen)) < room_lines:
            shown.append(detail)
    return [*shown, f"{len(details) - len(shown)} more: see `dvfsd status | less`."]


def _wrapped(paragraphs: Iterable[str], screen: terminal_size | None) -> list[str]:
    texts = [printable(text) for text in paragraphs if text]
    if not screen:
        return texts
    return [line for text in texts for line in textwrap.wrap(text, screen.columns, subsequent_indent="  ")]


def _named(indices: Iterable[int]) -> str:
    """Name some GPUs by their indices, as in "GPU 0-3, 7"."""
    # Consecutive indices all lie the same distance from their places in the sorted list.
    runs = groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return "GPU " + ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _title(node: Status) -> str:
    modes = " and ".join(sorted({gpu.mode.value for gpu in node.gpus if gpu.mode}))
    watts = [gpu.power_watts for gpu in node.gpus if gpu.power_watts is not None]
    parts = (
        "SIMULATED node" if node.simulated else "",
        f"{len(node.gpus)} GPU{'' if len(node.gpus) == 1 else 's'}",
        modes and f"mode {modes}",
        f"{sum(watts):.0f} W" if watts else "",
        node.schedule and f"schedule {node.schedule}",
    )
    return f"dvfsd {node.version}: {', '.join(filter(None, parts))}"


def _cells(gpu: GpuStatus) -> tuple[object, ...]:
    work_class = gpu.work_class and SHORT_CLASSES.get(gpu.work_class, gpu.work_class.value)
    clock = gpu.sm_clock_mhz and f"{gpu.sm_clock_mhz}{'*' if gpu.clock_cap_mhz else ''}"
    if predicted := gpu.predicted_saving_ratio:
        low, high = round(predicted.low * 100), round(predicted.high * 100)
        saved: str | None = f"~{high}%" if low == high else f"~{low}-{high}%"
    else:
        saved = _estimate(gpu.saving_ratio, gpu.saving_range_ratio)
    watts = None if gpu.power_watts is None else round(gpu.power_watts)
    return gpu.index, work_class, clock, watts, saved, _estimate(gpu.slowdown_ratio, gpu.slowdown_range_ratio)


def _estimate(likely: float | None, ends: ShareRange | None) -> str | None:
    if not ends:
        return format_percent(likely)
    low = 100 * rounded_share(ends.low)
    return f"{low:.1f}{'-' if low >= 0 else ' to '}{ends.high:.1%}"


def _legend(node: Status) -> str:
    parts = []
    if any(gpu.clock_cap_mhz for gpu in node.gpus):
        parts.append("* capped.")
    if any(gpu.saving_ratio is not None for gpu in node.gpus):
        parts.append("SAVED and SLOWER are estimates, for the time in mode control.")
    if any(gpu.saving_range_ratio or gpu.slowdown_range_ratio for gpu in node.gpus):
        parts.append("A range means that the counters cannot show the figure more closely.")
    if any(gpu.predicted_saving_ratio for gpu in node.gpus):
        parts.append("~ predicted for mode control; observing saves nothing.")
    return " ".join(parts)


def _budgets(gpus: Sequence[GpuStatus]) -> str:
    """The line on budgets, such as "Budget: 5% of busy time (GPU 0-2), 10% of run time (GPU 3)"."""
    sharing: dict[str, list[int]] = {}
    for gpu in gpus:
        if gpu.slowdown_of and not gpu.slowdown_budget_replaced:
            share = gpu.slowdown_budget_ratio
            amount = "unlimited" if share is None else f"{format_budget(share)} of"
            sharing.setdefault(f"{amount} {gpu.slowdown_of.words}", []).append(gpu.index)
    if not sharing:
        return ""
    differ = len(sharing) > 1 or any(gpu.slowdown_budget_replaced for gpu in gpus)
    budgets = [f"{text} ({_named(its)})" if differ else text for text, its in sharing.items()]
    slower = " SLOWER is in the same measure." if any(gpu.slowdown_ratio is not None for gpu in gpus) else ""
    return f"Budget: {', '.join(budgets)}.{slower}"


def _budget_caveats(gpus: Sequence[GpuStatus]) -> list[str]:
    """A line for each setting that overrides the budget on some GPUs."""
    replaced = [gpu for gpu in gpus if gpu.slowdown_budget_replaced]
    caveats = {
        "a latency target takes the place of the budget, and SLOWER is of busy time": [
            gpu.index for gpu in replaced if gpu.mode is not Mode.OBSERVE
        ],
        "a latency target takes the place of the budget in the prediction": [
            gpu.index for gpu in replaced if gpu.mode is Mode.OBSERVE
        ],
        "`policy: fixed` ignores the budget": [gpu.index for gpu in gpus if gpu.slowdown_budget_ignored],
        "`latency_sensitive` overrides `slowdown_of: run_time`": [
            gpu.index for gpu in gpus if gpu.run_time_overridden
        ],
    }
    return [f"{_named(indices)}: {text}." for text, indices in caveats.items() if indices]


def _forecasts(gpus: Iterable[GpuStatus]) -> list[str]:
    observed = [gpu for gpu in gpus if gpu.predicted_run_time_saving_ratio is not None and gpu.energy_joules]
    served = [gpu for gpu in observed if gpu.slowdown_budget_replaced]
    budgeted = [gpu for gpu in observed if not gpu.slowdown_budget_replaced]
    lines = []
    if served:
        saving, _ = _mean_forecasts(served)
        where = _named(gpu.index for gpu in served)
        lines.append(f"Predicted saving on {where}: {saving} under a latency target.")
    if budgeted:
        busy_time, run_time = _mean_forecasts(budgeted)
        where = f" on {_named(gpu.index for gpu in budgeted)}" if served else ""
        lines.append(
            f"Predicted saving{where}: {busy_time} with a budget of busy time, "
            f"{run_time} with one of run time."
        )
    return lines


def _mean_forecasts(gpus: Sequence[GpuStatus]) -> tuple[str, str]:
    """The likely saving under a budget of busy time and under one of run time, weighted by energy."""
    used_j = [gpu.energy_joules or 0.0 for gpu in gpus]

    def mean(shares: Iterable[float | None]) -> str:
        return f"{sum(map(mul, (share or 0.0 for share in shares), used_j)) / sum(used_j):.0%}"

    return (
        mean(gpu.predicted_busy_time_saving_ratio for gpu in gpus),
        mean(gpu.predicted_run_time_saving_ratio for gpu in gpus),
    )


def _other_slowdowns(gpus: Iterable[GpuStatus]) -> list[str]:
    """Lines on the slowdown of earlier work whose budget was in the other measure, busy time or run time."""
    slowdowns: dict[str, dict[int, ShareRange]] = {}
    for gpu in gpus:
        if gpu.slowdown_of and (likely := gpu.other_slowdown_ratio):
            ends = gpu.other_slowdown_range_ratio or ShareRange(likely, likely)
            slowdowns.setdefault(gpu.slowdown_of.other.words, {})[gpu.index] = ends
    lines = []
    for time, by_index in slowdowns.items():
        low = format_percent(min(each.low for each in by_index.values()))
        high = format_percent(max(each.high for each in by_index.values()))
        amount = high if low == high else f"{low} to {high}"
        by_gpu = ", depending on the GPU" if len(by_index) > 1 and low != high else ""
        took = f"took {amount} more {time}{by_gpu}"
        lines.append(f"{_named(by_index)}: earlier work, with a budget of {time}, {took}.")
    return lines


def _pods(gpus: Iterable[GpuStatus]) -> list[str]:
    indices: dict[str, list[int]] = {}
    for gpu in gpus:
        for each in gpu.pods:
            indices.setdefault(f"{each.namespace}/{each.pod}", []).append(gpu.index)
    return [f"Pod {name}: {_named(its_own)}." for name, its_own in indices.items()]


def _server(server: ServerStatus) -> list[str]:
    """A line of the server's figures, and then any advice, which its targets share."""
    figures = [_latency(each) for each in server.latencies] + list(map(_percentile, server.percentiles))
    if server.joules_per_token is not None:
        figures.append(f"{server.joules_per_token:.3g} J per token")
    about = ", ".join([server.engine or "not loaded", *([_named(server.gpus)] if server.gpus else [])])
    called = server_title(server.name, server.url)
    advice = dict.fromkeys(each.advice for each in server.percentiles if each.advice)
    return [f"Server {called} ({about}): {', '.join(figures)}.", *advice]


def _percentile(status: PercentileStatus) -> str:
    """How a percentile target fares, as in "0.4% over 500ms to first token (target p99 500ms)"."""
    target = f"target p{status.percentile:g} {format_latency(status.target_seconds)}"
    if status.late_ratio is None or status.edge_seconds is None:
        return f"no recent time {status.latency.words} ({target})"
    # One window cannot show that a target is missed. The controller judges that, and a GPU's reason says it.
    over = ", exceeded lately" if 100 * status.late_ratio > 100 - status.percentile else ""
    # Late requests are counted against the edge of a histogram's bucket, which may be below the target.
    edge = format_latency(float(f"{status.edge_seconds:.3g}"))
    return f"{round(100 * status.late_ratio, 3):.3g}% over {edge} {status.latency.words} ({target}{over})"


def _latency(status: LatencyStatus) -> str:
    """A mean latency and its target, as in "12ms per token (target 25ms, 52% room)"."""
    mean_s, target_s = status.mean_seconds, status.target_seconds
    mean = "unknown time" if mean_s is None else format_latency(float(f"{mean_s:.3g}"))
    notes = [f"target {format_latency(target_s)}"] if target_s else []
    if target_s and mean_s is not None:
        notes.append("missed" if mean_s > target_s else f"{1 - mean_s / target_s:.0%} room")
    return f"{mean} {status.latency.words}" + (f" ({', '.join(notes)})" if notes else "")


def _holds(node: Status) -> list[str]:
    """A line for each hold. Holds that differ only in their GPU share one."""
    index_of = {gpu.uuid: gpu.index for gpu in node.gpus if gpu.uuid}
    targets, sharing = [], dict[tuple[str, ...], list[int]]()
    for hold in node.holds:
        if hold.uuid in index_of:
            sharing.setdefault(_hold_details(hold), []).append(index_of[hold.uuid])
        else:
            target = f"job {hold.job_id}" if hold.job_id else hold.uuid or "every GPU"
            targets.append((target, *_hold_details(hold)))
    targets += [(_named(indices), *terms) for terms, indices in sharing.items()]
    return [f"Held: {', '.join(filter(None, parts))}" for parts in targets]


def _hold_details(hold: HoldStatus) -> tuple[str, ...]:
    return (
        "detached" if hold.detach else "",
        f"by process {hold.owner_pid}" if hold.owner_pid else "",
        "" if hold.remaining_seconds is None else f"{timedelta(seconds=round(hold.remaining_seconds))} left",
        hold.reason,
    )
