"""The jobs that a scheduler has announced, and who is on each GPU. No I/O, and no clock of its own."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.jobs.announcement import Allocation, Announcement
from dvfsd.jobs.presence import Presence
from dvfsd.records import Card, Instant, Job, JobKind, Observation

MAX_JOBS = 512  # More than a node runs at once, so only jobs whose epilog never came are pushed out.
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
        """A job well past its limit loses its claim to GPUs, and is forgotten once its processes go too."""
        for job_id, known in list(self._announced.items()):
            if known.end_wall_s is None or now.wall_s <= known.end_wall_s + OVERDUE_S:
                continue
            if any(Job(job_id, JobKind.SLURM) in presence.jobs for presence in self._presence.values()):
                self._announced[job_id] = replace(known, gpus=Allocation())
            else:
                del self._announced[job_id]

    def attribute(self, observation: Observation, card: Card) -> Observation:
        """Note who is on the GPU, and return the observation with Slurm's jobs under their numbers."""
        self._cards[card.uuid] = card
        if self._announced and observation.jobs:
            named = (name for job in observation.jobs for name in self._names(job, card.uuid))
            observation = replace(observation, jobs=tuple(dict.fromkeys(named)))
        self._presence[card.uuid].update(observation)
        return observation

    def occupancy(self, uuid: str, now: Instant) -> Occupancy:
        """The jobs with a process on the GPU, or else those that were given it."""
        presence = self._presence[uuid]
        jobs = presence.jobs or _jobs(self._holders(uuid))
        tenants = {job: Tenant(job, self._announced.get(job.id)) for job in jobs}
        lead = tenants[presence.lead or jobs[-1]] if jobs else None
        just_vacated = uuid in self._vacated_s and now.monotonic_s - self._vacated_s[uuid] < VACATED_S
        return Occupancy(tuple(tenants.values()), lead, just_vacated)

    def _names(self, job: Job, uuid: str) -> tuple[Job, ...]:
        """A job's own name is better evidence than an allocation, which may be shared or stale."""
        if job.kind is JobKind.PROCESS:
            return _jobs(self._holders(uuid)) or (job,)
        if job.kind is JobKind.POD or job.id.isdigit():
            return (job,)
        return (
            _jobs(known for known in self._announced.values() if known.sluid == job.id)
            or _jobs(known for known in self._holders(uuid) if not known.sluid)
            or (job,)
        )

    def _holders(self, uuid: str) -> list[Announcement]:
        return [known for known in self._announced.values() if self._was_given(known, uuid)]

    def _was_given(self, announcement: Announcement, uuid: str) -> bool:
        return uuid in self._cards and announcement.gpus.includes(self._cards[uuid], self._cards.values())


def _jobs(announcements: Iterable[Announcement]) -> tuple[Job, ...]:
    return tuple(Job(known.job_id, JobKind.SLURM) for known in announcements)
