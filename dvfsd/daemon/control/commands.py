"""What each request on the control socket does.

These run on the client's thread, so they may wait. Each hands the part that needs the engine to the loop.

A hold is a demand that GPUs run at full speed. It is the operator's, or else belongs to a process and ends
with it. With `detach` the daemon also closes the driver, and with `lend` it leaves the GPU's settings to that
process. An announcement is what a Slurm prolog says of a job. The ledger has each job's sums in memory, and
the history has them on disk.
"""

import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.config.schema import Config
from dvfsd.daemon.control.hold_request import check_hold, holds_of
from dvfsd.daemon.control.protocol import (
    Done,
    HoldRequest,
    JobEnded,
    JobEndRequest,
    JobStartRequest,
    RecordLostRequest,
    ReloadRequest,
    Request,
    Resumed,
    ResumeRequest,
    Status,
    StatusRequest,
)
from dvfsd.daemon.control.status import node_status, without_private
from dvfsd.daemon.control.wire import Peer
from dvfsd.daemon.early_holds import left_holds, resolved, uuids_by_name
from dvfsd.daemon.loop import Loop
from dvfsd.daemon.services import Services
from dvfsd.engine.holds import Hold, load_holds, save_holds, without_gpus
from dvfsd.engine.orders import HANDS_OFF
from dvfsd.gpu.records import Card, Lever
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.jobs.store import load_announcements, restrict_job_files, save_announcement
from dvfsd.ledger.records import JobSnapshot

log = logging.getLogger(__name__)

HOLD_WAIT_S = 5.0  # A hold waits this long for full speed, which is enough to notice a hung card.
EPILOG_WAIT_S = 1.0  # The end of a job waits this long for full speed, since an epilog has 2 s in all.
CHECK_S = 0.02


class Commands:
    def __init__(self, loop: Loop, directory: Path, services: Services, *, simulated: bool) -> None:
        self._loop = loop
        self._services = services
        self._directory = directory
        self._simulated = simulated
        self._start_wall_s = loop.now.wall_s
        self._saving = threading.Lock()
        self._announcements: list[Announcement] = []

    def load_state(self) -> None:
        """On the loop's thread, take up the holds and the jobs from before this daemon started."""
        self._loop.set_holds(load_holds(self._directory))
        self.take_left_holds()
        if not self._simulated:
            restrict_job_files()
            self._announcements = load_announcements()
        for announcement in self._announcements:
            self._loop.engine.registry.start(announcement.request())

    def take_left_holds(self) -> None:
        """On the loop's thread, take over the holds of commands that began while no daemon answered."""
        for place, left in left_holds(self._directory).items():
            cards, now_s = self._loop.engine.cards, time.monotonic()
            running = [resolved(hold, cards) for hold in left if not hold.lapsed(now_s)]
            if added := [hold for hold in running if hold not in self._loop.holds]:
                self._put_in_force(added)
            if not self._save_holds():  # Until they are saved, what was left must outlast a restart.
                shutil.rmtree(place, ignore_errors=True)

    def save_state(self) -> None:
        """On the loop's thread, write the files of the holds and of the running jobs again."""
        if problem := self._save_holds():
            raise DvfsdError(problem)
        for announcement in [] if self._simulated else self._running_jobs():
            save_announcement(announcement)

    def handle(self, request: Request, peer: Peer) -> Struct:
        match request:
            case StatusRequest():
                return self._status(peer)
            case HoldRequest():
                return self._hold(request, _owner(request, peer))
            case ResumeRequest():
                return self._resume(request, _owner(request, peer))
            case JobStartRequest():
                return Done(self._loop.change(lambda: self._start_job(request.announcement)))
            case JobEndRequest():
                return self._end_job(request.job_id)
            case RecordLostRequest():
                log.error("the record of job %s is lost: %s", request.job_id, request.why)
                self._loop.post(self._loop.note_lost_record)
                return Done()
            case ReloadRequest():
                self._services.reload()
                return Done()

    def _status(self, peer: Peer) -> Status:
        loop, snapshot, now_s = self._loop, self._loop.latest(), time.monotonic()
        whole = node_status(snapshot, loop.holds, loop.reload_problem, now_s, simulated=self._simulated)
        return whole if peer.may_read_private else without_private(whole, snapshot)

    def _hold(self, request: HoldRequest, owner_pid: int | None) -> Done:
        check_hold(request)
        uuids = self._loop.change(lambda: self._add_holds(request, owner_pid))
        until_s = time.monotonic() + (request.for_s or math.inf)
        warning = self._save_holds()
        if request.detach and not _wait_for(lambda: self._loop.latest().health.detached, HOLD_WAIT_S):
            raise DvfsdError(
                "the hold is in place, but a call to the driver has hung, so the driver is still open. "
                "dvfsd lets go when the call returns; to force it, stop the daemon."
            )
        if late := self._wait_for_full_speed(uuids, CHECK_S if request.detach else HOLD_WAIT_S):
            state = "is in place, but" if time.monotonic() < until_s else "has run out, and"
            raise DvfsdError(f"the hold {state} {late} See `dvfsd status`.")
        limited, remark = _named(self._cards(), self._budgeted().intersection(uuids)), ""
        if limited and request.detach:
            log.warning(
                remark := "no power budget is kept while detached: every GPU is at its own power limit."
            )
        elif limited:
            remark = f"a power budget still limits {limited}. Only `dvfsd hold --detach` lifts that."
        return Done(f"{remark} {warning}".strip())

    def _add_holds(self, request: HoldRequest, owner_pid: int | None) -> list[str]:
        cards, job_id = self._loop.engine.cards, request.job_id
        # A process's own hold may name a card that has yet to give its UUID, so that a slow card does not
        # keep the process from running. The name is then kept as typed.
        unanswered = not cards or len(cards) < len(self._loop.pool.workers)
        named = self._uuids(request.gpus, keep_unknown=unanswered and request.own and not request.lend)
        uuids = self._gpus_of_job(job_id) if job_id else named or list(self._loop.engine.terms)
        if request.lend and self._loop.engine.budgeted.intersection(uuids):
            raise DvfsdError("the daemon keeps that GPU within a power budget. Stop the daemon first.")
        self._put_in_force(holds_of(request, named, owner_pid))
        return uuids

    def _put_in_force(self, added: Sequence[Hold]) -> None:
        kept = (hold for hold in self._loop.holds if not any(new.replaces(hold) for new in added))
        self._loop.set_holds((*kept, *added))
        first = added[0]
        log.info(
            "%s: %s%s%s",
            ", ".join(hold.target(self._loop.engine.cards) for hold in added),
            first.clause,
            "" if first.until_s is None else f" for {round(first.until_s - time.monotonic(), 1):g} s",
            ", and detached from the driver" if first.detach else "",
        )

    def _resume(self, request: ResumeRequest, owner_pid: int | None) -> Resumed:
        resumed = self._loop.change(lambda: self._lift_holds(request, owner_pid))
        return Resumed(self._save_holds() or resumed.warning, resumed.was_held)

    def _lift_holds(self, request: ResumeRequest, owner_pid: int | None) -> Resumed:
        before, uuids, job_id = self._loop.holds, self._uuids(request.gpus), request.job_id
        if (uuids or job_id) and owner_pid is None and any(hold.detach for hold in before):
            raise InputError(
                "the whole node is detached from the driver. Only a plain `dvfsd resume` ends that."
            )
        if uuids:
            kept = without_gpus(before, owner_pid, uuids, self._loop.engine.terms)
        else:
            lifted = [h for h in before if h.owner_pid == owner_pid and job_id in (None, h.job_id)]
            kept = tuple(hold for hold in before if hold not in lifted)
        if kept != before:
            self._loop.set_holds(kept)
            log.info(
                "resumed %s",
                f"job {job_id}" if job_id else _named(self._loop.engine.cards, uuids) or "every GPU",
            )
        others = ", ".join(sorted({hold.target(self._loop.engine.cards) for hold in kept}))
        return Resumed(others and f"other holds remain, on {others}. See `dvfsd status`.", kept != before)

    def _save_holds(self) -> str:
        """Write the holds to their file. Return a warning if that fails, or else an empty string."""
        try:
            with self._saving:
                save_holds(self._directory, self._loop.holds)
        except OSError as error:
            return f"this will not survive a restart: cannot write in {self._directory}: {error.strerror}."
        return ""

    def _start_job(self, announcement: Announcement) -> str:
        registry, job_id = self._loop.engine.registry, announcement.job_id
        before = registry.request(job_id)
        registry.start(announcement.request())
        self._announcements = [*(job for job in self._running_jobs() if job.job_id != job_id), announcement]
        # Slurm reuses job numbers, so a new run starts its sums afresh. The same run announced twice keeps
        # them.
        if registry.request(job_id) and not (before and before.run == announcement.run):
            self._loop.engine.ledger.forget_job(job_id)
        self._loop.engine.invalidate()
        if warning := announcement.warning(self._loop.engine.config.jobs):
            log.warning("%s", warning)
        return warning

    def _running_jobs(self) -> list[Announcement]:
        return [job for job in self._announcements if self._loop.engine.registry.request(job.job_id)]

    def _end_job(self, job_id: str) -> JobEnded:
        """For an epilog: end the job and its holds, wait for full speed on its GPUs, and give its sums."""
        loop, held = self._loop, any(hold.job_id == job_id for hold in self._loop.holds)

        request = loop.ask(lambda: loop.engine.registry.request(job_id))

        def end() -> tuple[str, ...]:
            loop.set_holds(tuple(hold for hold in loop.holds if hold.job_id != job_id))
            return self._loop.engine.registry.end(job_id, loop.now)

        late = self._wait_for_full_speed(loop.change(end), EPILOG_WAIT_S)
        if held:
            self._save_holds()

        def account() -> tuple[JobSnapshot | None, Config]:
            loop.engine.ledger.settle()
            return loop.engine.ledger.job(job_id), loop.engine.config

        job, config = loop.ask(account)
        # `stored_job` first writes the ledger's latest sums to the history, so a later crash loses none of
        # this job. The history then covers more of the job than the ledger if an earlier daemon saw a part
        # of it, and less only if its file was moved or lost.
        stored = self._services.stored_job(Job(job_id, JobKind.SLURM), request.run if request else None)
        if stored and (job is None or stored.totals.seconds > job.totals.seconds):
            job = stored
        return JobEnded(job, self._simulated, self._start_wall_s, str(config.state_dir), late)

    def _uuids(self, names: Sequence[str], *, keep_unknown: bool = False) -> list[str]:
        cards = self._loop.engine.cards
        known = uuids_by_name(cards)
        if not keep_unknown and (unknown := [name for name in names if name.casefold() not in known]):
            indices = ", ".join(str(card.index) for card in cards) or "none yet"
            raise InputError(f"there is no GPU {unknown[0]!r}. Give a UUID or an index ({indices}).")
        return list(dict.fromkeys(known.get(name.casefold(), name) for name in names))

    def _gpus_of_job(self, job_id: str) -> list[str]:
        registry, now = self._loop.engine.registry, self._loop.now
        jobs = {
            uuid: [job.id for job in registry.occupancy(uuid, now).jobs] for uuid in self._loop.engine.terms
        }
        uuids = [uuid for uuid, job_ids in jobs.items() if job_id in job_ids]
        if not uuids and registry.request(job_id) is None:
            running = ", ".join(sorted({each for job_ids in jobs.values() for each in job_ids})) or "none"
            raise InputError(f"job {job_id!r} is on no GPU of this node. The jobs here are: {running}.")
        return uuids

    def _wait_for_full_speed(self, uuids: Collection[str], timeout_s: float) -> str:
        """Wait for these GPUs to reach full speed. Return a sentence on any that did not, or else ""."""
        late = set(uuids)

        def all_arrived() -> bool:
            # A GPU that has arrived stays off the list, even if a short hold ends and it is capped again.
            late.intersection_update(self._unsettled())
            return not late

        _wait_for(all_arrived, timeout_s)
        return f"full speed is not back yet on {_named(self._cards(), late)}." if late else ""

    def _cards(self) -> list[Card]:
        return [gpu.terms.card for gpu in self._loop.latest().gpus]

    def _budgeted(self) -> set[str]:
        return {uuid for uuid, orders in self._loop.pool.exchange.orders.items() if orders.budgeted}

    def _unsettled(self) -> set[str]:
        """The GPUs whose workers have yet to obey, or for which the journal still lists a cap."""
        pool, budgeted, now_s = self._loop.pool, self._budgeted(), time.monotonic()
        behind = {
            worker.card.uuid
            for worker in pool.workers
            if worker.card and worker.step and not worker.trouble(now_s)
            if worker.step.tried != pool.exchange.orders.get(worker.card.uuid, HANDS_OFF)
        }
        entries = pool.journal.entries()
        # A power limit that keeps a power budget stays under a hold, so it is not waited for.
        return behind | {
            e.uuid for e in entries if e.lever is not Lever.POWER_LIMIT or e.uuid not in budgeted
        }


def _named(cards: Iterable[Card], uuids: Collection[str]) -> str:
    return ", ".join(f"GPU {card.index}" for card in cards if card.uuid in uuids)


def _owner(request: HoldRequest | ResumeRequest, peer: Peer) -> int | None:
    """The pid that owns the hold, or None for the operator.

    The kernel gives pid 0 for a caller outside the daemon's PID namespace.
    """
    if request.own and not peer.pid:
        raise DvfsdError("the daemon cannot see this process. Run it outside its container.")
    return peer.pid if request.own else None


def _wait_for(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline_s:
        time.sleep(CHECK_S)
    return met
