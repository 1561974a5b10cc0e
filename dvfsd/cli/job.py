"""`dvfsd job start` and `dvfsd job end`.

These report failure like any command. The shipped scripts around them are what always exits 0 in time.

Slurm runs those scripts on each node, as the prolog before a job and the epilog after it. An announcement is
what the prolog learns of the job: its GPUs, its time limit, and its user's choice of tuning. The controller
is slurmctld.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import node_name, runtime_dir
from dvfsd.cli.app import command_group
from dvfsd.cli.common import ConfigOption, JsonOption, UnreadConfigOption, print_json, warn
from dvfsd.daemon.control.client import NoAnswerError, NoDaemonError, request
from dvfsd.daemon.control.protocol import Done, JobEnded, JobEndRequest, JobStartRequest, RecordLostRequest
from dvfsd.jobs import store
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm import environment
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.ledger.job_record import append_record, job_record

# How long to wait for the driver when undoing a dead daemon's settings. With `restore.DEADLINE_S` for the
# cards, it stays under the 30 s after which the epilog script kills the command.
CONNECT_DEADLINE_S = 20.0

job = command_group("Tell the daemon of a Slurm job, from a prolog or epilog.")


@job.command()
def start(config: UnreadConfigOption = None) -> None:
    """Announce the job in Slurm's environment variables, with its GPUs and its user's choice."""
    announcement = environment.announce(os.environ, time.time())
    # Announce at once, so that a slow controller cannot lose the user's choice. The time limit is left out
    # until the controller has confirmed it, since backfill may have given the prolog one that is too short.
    early = replace(announcement, end_wall_s=None)
    saved = _announce(early)
    # An empty allocation means that the job has no GPUs here.
    if announcement.gpus == Allocation():
        return
    try:
        announcement = environment.ask_controller(announcement, os.environ)
    except DvfsdError as error:
        if "SLURM_JOB_END_TIME" not in os.environ:
            raise
        # Use the prolog's limit. A job near its limit gets full speed, so one that is too short only costs
        # some saving. With none, a slowed job could run out of time.
        warn(str(error))
    # A short job may be over before a busy controller answers. Its epilog has then removed the saved
    # announcement, and it must not be announced again.
    if not saved or store.is_current(early):
        _announce(announcement)


@job.command()
def end(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Return the job's GPUs to full speed, and add its record to state_dir/jobs.jsonl. Prints JSON."""
    job_id = environment.job_id(os.environ)
    announcement = store.take_announcement(job_id)
    try:
        ended = request(JobEndRequest(job_id), JobEnded)
    except (NoDaemonError, NoAnswerError) as error:
        if isinstance(error, NoDaemonError):
            _undo_what_a_dead_daemon_left()
        if announcement:
            _record_from_history(announcement, config)
        raise
    warn(ended.warning)
    record = _record(job_id, announcement, ended)
    try:
        if _had_gpus(announcement, ended):
            append_record(record, Path(ended.state_dir))
    except DvfsdError as error:
        with suppress(DvfsdError):
            request(RecordLostRequest(job_id, str(error)), Done)
        raise
    finally:
        print_json(record)  # This comes last, since a failure to print ends the command.


def _had_gpus(announcement: Announcement | None, ended: JobEnded) -> bool:
    return bool(ended.job or (announcement and announcement.gpus != Allocation()))


def _record(job_id: str, announcement: Announcement | None, ended: JobEnded) -> dict[str, object]:
    return job_record(
        job_id,
        ended.job,
        node=os.environ.get("SLURMD_NODENAME") or node_name(),
        node_count=announcement.node_count if announcement else None,
        account=(announcement and announcement.account) or os.environ.get("SLURM_JOB_ACCOUNT"),
        partition=(announcement and announcement.partition) or os.environ.get("SLURM_JOB_PARTITION"),
        run=announcement.run if announcement else None,
        end_wall_s=time.time(),
        simulated=ended.simulated,
        partial=announcement is None or announcement.announced_wall_s < ended.daemon_start_wall_s,
    )


def _record_from_history(announcement: Announcement, config: Path | None) -> None:
    """With no daemon to ask, the job gets a partial record of what the history has, even of nothing."""
    # Imported here, since every other prolog and epilog can do without them.
    from dvfsd.config.load import load_config
    from dvfsd.ledger.history import history_path
    from dvfsd.ledger.history_file import HistoryFile

    path, job = history_path(load_config(config), simulated=False), announcement.request().job
    if not path.exists():
        return  # No daemon has run on this node, so none would prune its records.
    stored = HistoryFile(path).job(job, announcement.run, time.time())
    # A daemon that started after every job makes `_record` mark the record as partial.
    ended = JobEnded(stored, simulated=False, daemon_start_wall_s=math.inf, state_dir=str(path.parent))
    if _had_gpus(announcement, ended):
        append_record(_record(job.id, announcement, ended), path.parent)


def _announce(announcement: Announcement) -> bool:
    """Leave the job for later daemons and tell this one. Either is enough. Returns whether it was saved."""
    unsaved = None
    try:
        store.save_announcement(announcement)
    except DvfsdError as error:
        unsaved = error
    try:
        warn(request(JobStartRequest(announcement), Done).warning)
    except NoDaemonError:
        if unsaved:
            raise unsaved from None
        warn("no daemon is running. It will learn of this job when it starts.")
    if unsaved:
        warn(f"{unsaved} The daemon knows of the job, but would forget it in a restart.")
    return not unsaved


def _undo_what_a_dead_daemon_left() -> None:
    # Imported here, since loading NVML's binding would slow every other prolog and epilog.
    from dvfsd.actuator.journal import Journal
    from dvfsd.actuator.restore import restore_journal
    from dvfsd.drivers import open_driver

    result = restore_journal(open_driver(), Journal(runtime_dir()), connect_deadline_s=CONNECT_DEADLINE_S)
    for uuid, problem in result.failed.items():
        warn(f"could not restore {uuid}: {problem}")
