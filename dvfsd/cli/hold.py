"""`dvfsd hold` and `dvfsd resume`."""

import re
import sys
from typing import Annotated

import typer

from dvfsd.cli.common import ConfigOption
from dvfsd.cli.status import SimulatedOption
from dvfsd.daemon.control.client import request
from dvfsd.daemon.control.protocol import Done, HoldRequest, ResumeRequest
from dvfsd.errors import InputError
from dvfsd.text import printable

UNITS_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(min|[smhd]) ?")

GpusArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[GPU]...", help="Indices or UUIDs. Default: every GPU.")
]
JobOption = Annotated[str | None, typer.Option("--job", metavar="ID", help="The GPUs of this job.")]


def hold(
    gpus: GpusArgument = None,
    job: JobOption = None,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="Such as 90s, 30m or 2h. Default: until resume."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the status and the log.")] = "",
    detach: Annotated[
        bool, typer.Option("--detach", help="Also let go of the driver, for an upgrade, reset or MIG change.")
    ] = False,
    simulated: SimulatedOption = False,
    config: ConfigOption = None,
) -> None:
    """Run some GPUs, a job or the whole node at full speed. Returns once they are."""
    names = _names(gpus, job)
    for_s = None if duration is None else parse_duration(duration)
    # Arguments that are not UTF-8 arrive with surrogates, which JSON cannot carry.
    message = HoldRequest(names, job and printable(job), for_s, printable(reason), detach)
    done = request(message, Done, simulated=simulated or None)
    until = "until `dvfsd resume`" if duration is None else f"for {duration.strip()}"
    speed = "" if done.warning else " at full speed"  # The warning may be of a power budget.
    _report(f"Holding {_target(names, job)}{speed}{', detached' if detach else ''}, {until}.", done)


def resume(
    gpus: GpusArgument = None,
    job: JobOption = None,
    simulated: SimulatedOption = False,
    config: ConfigOption = None,
) -> None:
    """End the holds on some GPUs or a job, or all of them."""
    names = _names(gpus, job)
    done = request(ResumeRequest(names, job and printable(job)), Done, simulated=simulated or None)
    _report(f"Resumed {_target(names, job)}.", done)


def parse_duration(text: str) -> float:
    cleaned = text.strip().lower()
    spans = _SPAN.findall(cleaned)
    if not spans or _SPAN.sub("", cleaned):
        raise InputError(f"--for {text!r} is not a duration. Give it a unit: 90s, 30m, 2h, 1d or 1h30m.")
    return sum(float(number) * UNITS_S[unit] for number, unit in spans)


def _names(gpus: list[str] | None, job: str | None) -> tuple[str, ...]:
    """An empty name, as from a shell variable that is not set, must not come to mean every GPU."""
    if gpus and job:
        raise InputError("give either GPUs or --job, not both.")
    if job == "":
        raise InputError("--job is empty. Give the job's id, as `dvfsd status --json` shows it.")
    return tuple(printable(name.strip()) for listed in gpus or () for name in listed.split(","))


def _target(names: tuple[str, ...], job: str | None) -> str:
    return f"job {job}" if job else f"GPU {', '.join(names)}" if names else "every GPU"


def _report(line: str, done: Done) -> None:
    print(printable(line))
    if done.warning:
        print(f"dvfsd: {printable(done.warning)}", file=sys.stderr)
