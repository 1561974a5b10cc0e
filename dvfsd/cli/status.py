"""`dvfsd status`: what the running daemon is doing with each GPU, and why."""

import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Annotated

import msgspec
import typer

from dvfsd.actuator.journal import Journal
from dvfsd.cli.common import ConfigOption, JsonOption, format_table, print_json
from dvfsd.daemon.control.client import NoDaemonError, request, runtime_dirs
from dvfsd.daemon.control.protocol import GpuStatus, HoldStatus, Status, StatusRequest
from dvfsd.errors import DvfsdError
from dvfsd.records import WorkClass
from dvfsd.text import printable

REFRESH_S = 1.0
HEADER = ("GPU", "CLASS", "MHZ", "WATTS", "SAVED", "SLOWER", "REASON")
SHORT_CLASSES = {WorkClass.COMMUNICATION: "comm"}  # At 80 columns, the reason needs the room.
MIN_REASON_COLUMNS = 20
# When a reason must be cut, the first to go is the opening that only repeats the other columns.
_OPENING = re.compile(
    r"^(Capped at \d+ MHz|At full speed|Left as it is)[,:]? "
    r"(because |where this \w+ work (measures )?|for a few seconds, )?"
)

SimulatedOption = Annotated[
    bool, typer.Option("--simulate", help="Ask the simulated daemon, even if a real one runs too.")
]


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
    simulated: SimulatedOption = False,
    config: ConfigOption = None,
) -> None:
    """Show each GPU's class, clock, watts, saving and slowdown, and the reason for its clock."""
    ask = partial(request, StatusRequest(), Status, simulated=simulated or None)
    show = _print_json if as_json else _print_text
    try:
        first = ask()
    except NoDaemonError as error:
        raise NoDaemonError(f"{error}{_leftovers()}") from None
    if not watch:
        show(first)
        return
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _watch_live(first, ask)
        else:
            _watch_plain(first, ask, show, separator="" if as_json else "\n")


def render(node: Status, columns: int | None = None, *, one_line_each: bool = False) -> str:
    """With no width, nothing is wrapped or cut, which suits a pipe."""
    table = format_table(HEADER, map(_cells, node.gpus)).splitlines() if node.gpus else []
    notes = [_legend(node), *(_hold_line(hold, node) for hold in node.holds)]
    notes += [f"Problem: {problem}" for problem in node.problems]
    lines = [printable(_title(node)), *table, *map(printable, filter(None, notes))]
    if columns is None:
        return "\n".join(lines)
    indent = table[0].index(HEADER[-1]) if table else 0
    fitted = []
    for line in lines:
        if line not in table or columns - indent < MIN_REASON_COLUMNS:
            fitted += textwrap.wrap(line, columns, subsequent_indent="  ")
        else:
            fitted.append(line[:indent] + _fit_reason(line[indent:], indent, columns, one_line_each))
    return "\n".join(fitted)


def _leftovers() -> str:
    if not any(Journal(directory).entries() for directory in runtime_dirs(simulated=False)):
        return ""
    return " Settings remain on some GPUs: run `dvfsd restore`, unless `calibrate` or `selftest` is at work."


def _fit_reason(reason: str, indent: int, columns: int, one_line: bool) -> str:
    if one_line:
        return textwrap.shorten(_OPENING.sub("", reason), columns - indent, placeholder="...")
    return f"\n{' ' * indent}".join(textwrap.wrap(reason, columns - indent))


def _print_json(node: Status) -> None:
    print_json(msgspec.to_builtins(node))


def _print_text(node: Status) -> None:
    print(render(node, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def _watch_plain(
    first: Status, ask: Callable[[], Status], show: Callable[[Status], None], separator: str
) -> None:
    show(first)
    while True:
        print(end=separator, flush=True)
        time.sleep(REFRESH_S)
        try:
            show(ask())
        except DvfsdError as error:  # The daemon may only be restarting.
            print(f"dvfsd: {error}", file=sys.stderr)


def _watch_live(first: Status, ask: Callable[[], Status]) -> None:
    from rich.live import Live
    from rich.text import Text

    def frame(node: Status) -> str:
        columns, rows = shutil.get_terminal_size()
        whole = render(node, columns)
        return whole if whole.count("\n") < rows else render(node, columns, one_line_each=True)

    text = frame(first)
    with Live(auto_refresh=False, screen=True) as live:
        while True:
            live.update(Text(text), refresh=True)
            time.sleep(REFRESH_S)
            try:
                text = frame(ask())
            except DvfsdError as error:
                text = f"dvfsd: {error}"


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
        saved = _percent(gpu.saving_ratio)
    watts = None if gpu.power_watts is None else round(gpu.power_watts)
    return gpu.index, work_class, clock, watts, saved, _percent(gpu.slowdown_ratio), gpu.reason


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{round(share, 3) + 0.0:.1%}"  # Adding zero turns -0.0 into 0.0.


def _legend(node: Status) -> str:
    parts = []
    if any(gpu.clock_cap_mhz for gpu in node.gpus):
        parts.append("* capped.")
    if any(gpu.saving_ratio is not None for gpu in node.gpus):
        parts.append("SAVED and SLOWER are estimates, for the time in mode control.")
    if any(gpu.predicted_saving_ratio for gpu in node.gpus):
        parts.append("~ predicted for mode control; observing saves nothing.")
    return " ".join(parts)


def _hold_line(hold: HoldStatus, node: Status) -> str:
    index = next((gpu.index for gpu in node.gpus if gpu.uuid == hold.uuid), hold.uuid)
    parts = (
        f"job {hold.job_id}" if hold.job_id else f"GPU {index}" if hold.uuid else "every GPU",
        "detached" if hold.detach else "",
        f"by process {hold.owner_pid}" if hold.owner_pid else "",
        "" if hold.remaining_seconds is None else f"{timedelta(seconds=round(hold.remaining_seconds))} left",
        hold.reason,
    )
    return f"Held: {', '.join(filter(None, parts))}"
