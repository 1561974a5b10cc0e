"""The jobs that a scheduler has announced, and who is on each GPU. No I/O, and no clock of its own."""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.jobs.announcement import Announcement
from dvfsd.jobs.presence import Presence
from dvfsd.records import Card, Instant, Job, JobKind, Observation

MAX_JOBS = 1024  # More than a node runs at once, so only jobs whose epilog never came are pushed out.
OVERDUE_S = 600.0  # Slurm has killed a job by this long after its limit, unless the limit was extended.
VACATED_S = 5.0  # Full speed for the rest of the epilog, whose health checks expect it.


class Tenant(Struct, frozen=True):
    job: Job
    announcement: Announcement | None = None


class Occupancy(Struct, frozen=True):
    tenants: tuple[Tenant, ...] = ()
    lead: Tenant | None = None  # The one whose account pays for the GPU's slowdown.
    just_vacated: bool = False

    @property
    def jobs(self) -> tuple[Job, ...]:
        return tuple(tenant.job for tenant in self.tenants)


class JobRegistry:
    def __init__(self) -> None:
        self._announced: dict[str, Announcement] = {}  # Oldest first.
        self._cards: dict[str, Card] = {}
        self._presence: defaultdict[str, Presence] = defaultdict(Presence)
        self._vacated_s: dict[str, float] = {}

    def announcement(self, job_id: str) -> Announcement | None:
        return self._announced.get(job_id)

    def start(self, announcement: Announcement) -> None:
        self._announced.pop(announcement.job_id, None)
        self._announced[announcement.job_id] = announcement
        if len(self._announced) > MAX_JOBS:
            del self._announced[next(iter(self._announced))]

    def end(self, job_id: str, now: Instant) -> tuple[str, ...]:
        """Forget the job, and name the GPUs that it was given or was last seen on."""
        job, announcement = Job(job_id, JobKind.SLURM), self._announced.pop(job_id, None)
        uuids = tuple(
            uuid
            for uuid in self._cards
            if job in self._presence[uuid].jobs or (announcement and self._was_given(announcement, uuid))
        )
        for uuid in uuids:
            self._presence[uuid].remove(job)
            self._vacated_s[uuid] = now.monotonic_s
        return uuids

    def expire(self, now: Instant) -> None:
        """Forget jobs whose epilog never came: those well past their limit, with no process on a GPU."""
        for job_id, announcement in list(self._announced.items()):
            if announcement.end_wall_s is not None and now.wall_s > announcement.end_wall_s + OVERDUE_S:
                job = Job(job_id, JobKind.SLURM)
                if not any(job in presence.jobs for presence in self._presence.values()):
                    del self._announced[job_id]

    def attribute(self, observation: Observation, card: Card) -> Observation:
        """Note who is on the GPU, and return the observation with Slurm's jobs under their numbers."""
        self._cards[card.uuid] = card
        if self._announced and observation.jobs:
            named = (self._named(job, card.uuid) for job in observation.jobs)
            observation = replace(observation, jobs=tuple(dict.fromkeys(named)))
        self._presence[observation.uuid].update(observation)
        return observation

    def occupancy(self, uuid: str, now: Instant) -> Occupancy:
        presence = self._presence[uuid]
        tenants = {job: Tenant(job, self._announced.get(job.id)) for job in presence.jobs}
        lead = tenants[presence.lead] if presence.lead else None
        if lead is None and (holder := self._holder(uuid)):
            lead = Tenant(Job(holder.job_id, JobKind.SLURM), holder)
            tenants[lead.job] = lead
        just_vacated = uuid in self._vacated_s and now.monotonic_s - self._vacated_s[uuid] < VACATED_S
        return Occupancy(tuple(tenants.values()), lead, just_vacated)

    def _named(self, job: Job, uuid: str) -> Job:
        """A job's own number is better evidence than its allocation, which rests on reading gres.conf."""
        if job.kind is JobKind.POD or (job.kind is JobKind.SLURM and job.id.isdigit()):
            return job
        by_sluid = (known for known in self._announced.values() if known.sluid == job.id)
        known = next(by_sluid, None) or self._holder(uuid)
        if known is None or (job.kind is JobKind.SLURM and known.sluid not in ("", job.id)):
            return job
        return Job(known.job_id, JobKind.SLURM)

    def _holder(self, uuid: str) -> Announcement | None:
        """The job that was last given this GPU, so that one whose epilog never came gives way."""
        return next(
            (known for known in reversed(self._announced.values()) if self._was_given(known, uuid)), None
        )

    def _was_given(self, announcement: Announcement, uuid: str) -> bool:
        return uuid in self._cards and announcement.gpus.includes(self._cards[uuid], self._cards.values())
