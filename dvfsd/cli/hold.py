"""`dvfsd hold` and `dvfsd resume`.

A hold tells the daemon to keep some GPUs at full speed. It lasts until it is resumed, its time runs out, or
the command that it was made for ends. The journal lists the settings that dvfsd has made and not yet undone.
"""

import errno
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dvfsd.actuator.journal import Journal
from dvfsd.actuator.restore import CONNECT_DEADLINE_S, DEADLINE_S
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import runtime_dir
from dvfsd.base.text import printable
from dvfsd.cli.app import AFTER_DASHES
from dvfsd.cli.common import UnreadConfigOption, warn
from dvfsd.cli.duration import parse_duration
from dvfsd.cli.status import SimulatedOption
from dvfsd.daemon.control.client import NoAnswerError, NoDaemonError, request, runtime_dirs
from dvfsd.daemon.control.hold_request import check_hold, holds_of
from dvfsd.daemon.control.protocol import Done, HoldRequest, Resumed, ResumeRequest, Status, StatusRequest
from dvfsd.daemon.early_holds import leave_holds

_GPU_LIST = re.compile(r"((\d+|GPU-[\w-]+)(,|$))+", re.IGNORECASE)
MAX_NAME_CHARS = 30  # A command's name is cut to this length where it is given as the reason for a hold.
NOT_RUNNABLE, NOT_FOUND = 126, 127  # The exit statuses that a shell gives such a command.

GpusArgument = Annotated[
    list[str] | None, typer.Argument(metavar="GPU", help="Indices or UUIDs. Default: every GPU.")
]
JobOption = Annotated[str | None, typer.Option("--job", metavar="ID", help="The GPUs of this job.")]


def hold(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="GPU... -- COMMAND",
            help="Indices or UUIDs; by default, every GPU. A command is run, and the hold ends with it.",
        ),
    ] = None,
    job: JobOption = None,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="The longest that it lasts, such as 90s, 30m or 2h."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the status and the log.")] = "",
    detach: Annotated[
        bool, typer.Option("--detach", help="Also let go of the driver, for an upgrade, reset or MIG change.")
    ] = False,
    simulated: SimulatedOption = False,
    config: UnreadConfigOption = None,
) -> None:
    """Run some GPUs, a job, a command or the whole node at full speed."""
    gpus, command = _gpus_and_command(words or [], context.meta[AFTER_DASHES])
    names = _names(gpus, job)
    for_s = None if duration is None else parse_duration(duration)
    if command and not reason:
        reason = Path(command[0]).name[:MAX_NAME_CHARS]  # Anyone may read the status, so no arguments.
    # Arguments that are not UTF-8 arrive with surrogates, which JSON cannot carry.
    message = HoldRequest(names, job and printable(job), for_s, printable(reason), detach, own=bool(command))
    if command:
        _run_held(command, message, simulated)
    # With None for `simulated`, a real daemon is asked if one runs, and otherwise a simulated one.
    done = request(message, Done, simulated=simulated or None)
    until = "until `dvfsd resume`" if duration is None else f"for {duration.strip()}"
    speed = "" if done.warning else " at full speed"  # It may warn that a power budget still slows them.
    _report(f"Holding {_target(names, job)}{speed}{', detached' if detach else ''}, {until}.", done)


def resume(
    gpus: GpusArgument = None,
    job: JobOption = None,
    simulated: SimulatedOption = False,
    config: UnreadConfigOption = None,
) -> None:
    """End the holds on some GPUs or a job, or all of them."""
    names = _names(gpus, job)
    done = request(ResumeRequest(names, job and printable(job)), Resumed, simulated=simulated or None)
    if done.was_held:
        _report(f"Resumed {_target(names, job)}.", done)
    else:
        _report(f"There was no hold to end{f' on {_target(names, job)}' if names or job else ''}.", done)


def _gpus_and_command(words: list[str], after_dashes: list[str] | None) -> tuple[list[str], list[str]]:
    """Split the arguments into GPUs and a command. `words` has them all, with no `--` between."""
    if after_dashes is None:
        return words, []
    if not after_dashes or not after_dashes[0]:  # An empty word comes from a shell variable that is not set.
        raise InputError("no command follows `--`. Give one, or leave `--` out to hold until `dvfsd resume`.")
    gpus, command = words[: -len(after_dashes)], words[-len(after_dashes) :]
    # `--` may also be an option's value, or only end the options, as in `dvfsd hold -- 0 1`.
    if command != after_dashes or all(map(_GPU_LIST.fullmatch, command)):
        return words, []
    return gpus, command


def _run_held(command: list[str], message: HoldRequest, simulated: bool) -> NoReturn:
    """Replace this process with the command. The hold is tied to the pid, so it ends however that does."""
    check_hold(message)
    until_s = time.monotonic() + (message.for_s or math.inf)
    try:
        warn(request(message, Done, simulated=simulated or None).warning)
    except NoDaemonError:
        warn(f"no daemon is running. {_leave_hold(message, simulated)}")
        if not simulated:
            _undo_leftovers()
    except NoAnswerError:
        warn(f"the daemon did not answer. {_leave_hold(message, simulated)}")
    except DvfsdError as error:
        # The daemon keeps the hold but reports an error if a card is late in reaching full speed. One card
        # that hangs is no reason to keep the command off the others.
        if _is_held(simulated):
            warn(str(error))
        elif time.monotonic() >= until_s and not isinstance(error, InputError):
            warn("the hold ran out while a GPU was still not at full speed. See `dvfsd status`.")
        else:
            raise
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        _exec(command)
    except OSError as error:
        warn(f"cannot run {command[0]!r}: {error.strerror}.")
        raise typer.Exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE) from None


def _leave_hold(message: HoldRequest, simulated: bool) -> str:
    """Leave the hold where a daemon will find it, and say what came of that."""
    directory = runtime_dir(simulated=simulated)
    try:
        leave_holds(directory, holds_of(message, message.gpus, os.getpid()), time.monotonic())
    except (OSError, DvfsdError) as error:
        return f"The command runs with no hold, since none can be left in {directory}: {error}"
    if directory != runtime_dirs(simulated)[0]:
        return "The hold is left for a daemon of your own. The system's would keep only one made with sudo."
    return "The hold is left for when it is back."


def _undo_leftovers() -> None:
    """Run `dvfsd restore` if a dead daemon has left settings behind.

    Its cap would slow the command, and undoing that later would erase the command's own lock.
    """
    try:
        if not Journal(runtime_dir()).orphans():
            return
        # The restore runs in a process of its own, since this one cannot become the command while a call to
        # the driver hangs.
        process = subprocess.Popen(
            [sys.executable, "-m", "dvfsd", "restore"],
            cwd="/",  # Python imports from its working directory, which others may be able to write.
            env=os.environ | {"DVFSD_RUNTIME_DIR": str(runtime_dir().absolute())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        process.wait(CONNECT_DEADLINE_S + 2 * DEADLINE_S)
    except (OSError, DvfsdError, subprocess.TimeoutExpired):
        warn("an earlier run's settings may still be in force. See `dvfsd doctor`.")


def _is_held(simulated: bool) -> bool:
    """Whether the daemon has a hold that belongs to this process."""
    with suppress(DvfsdError):
        holds = request(StatusRequest(), Status, simulated=simulated or None).holds
        return any(each.owner_pid == os.getpid() for each in holds)
    return False


def _exec(command: list[str]) -> NoReturn:
    program = shutil.which(command[0]) or command[0]
    try:
        os.execvp(program, command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As for `env` and every shell, a file with no `#!` is a shell script.
    os.execv("/bin/sh", ["sh", "--", program, *command[1:]])


def _names(gpus: list[str] | None, job: str | None) -> tuple[str, ...]:
    """The GPUs that the arguments name, one by one.

    An empty name, as from a shell variable that is not set, must not come to mean every GPU.
    """
    if gpus and job:
        raise InputError("give either GPUs or --job, not both.")
    if job == "":
        raise InputError("--job is empty. Give the job's id, as `dvfsd status --json` shows it.")
    return tuple(printable(name.strip()) for listed in gpus or () for name in listed.split(","))


def _target(names: tuple[str, ...], job: str | None) -> str:
    return f"job {job}" if job else f"GPU {', '.join(names)}" if names else "every GPU"


def _report(line: str, done: Done) -> None:
    print(printable(line))
    warn(done.warning)
