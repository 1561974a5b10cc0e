"""The jobs that a scheduler has announced, and who is on each GPU. No I/O, and no clock of its own.

A Slurm prolog announces a job, with its request: its GPUs, its time limit and its user's choices. A GPU's
holders are the jobs that Slurm gave it to. Its tenants are the jobs with a process on it, or else its
holders.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.instant import Instant
from dvfsd.gpu.records import Card
from dvfsd.jobs.presence import Presence
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation, Request
from dvfsd.jobs.slurm.gres import certain_part

# A node runs fewer jobs than this at once, so only jobs whose epilog never came are pushed out.
MAX_JOBS = 512
OVERDUE_S = 600.0  # Slurm has killed a job by this long after its limit, unless the limit was extended.
# A GPU keeps full speed for this long after its job ends, since the epilog's health checks expect that.
VACATED_S = 5.0
# A job gets full speed in this last share of its time limit. Being killed would lose more than a cap saves.
NEAR_LIMIT_SHARE = 0.1
NEAR_LIMIT_MIN_S = 120.0  # The margin is at least this, which is the time to write a checkpoint.


class Tenant(Struct, frozen=True):
    job: Job
    request: Request | None = None
    awaited: bool = False  # Its scheduler will say what it asks for, and has not yet.
    near_limit: bool = False  # Its time limit is so near that it must not be slowed.


class Occupancy(Struct, frozen=True):
    tenants: tuple[Tenant, ...] = ()
    lead: Tenant | None = None  # The one whose account pays for the GPU's slowdown.
    just_vacated: bool = False  # A job on it has ended within `VACATED_S`.

    @property
    def jobs(self) -> tuple[Job, ...]:
        return tuple(tenant.job for tenant in self.tenants)


class JobRegistry:
    def __init__(self) -> None:
        self._announced: dict[str, Request] = {}  # Oldest first.
        self._ended_wall_s: dict[str, float] = {}  # Oldest first.
        self._pods: Mapping[str, Request] | None = None
        self._cards: dict[str, Card] = {}
        # The jobs that were given each GPU, oldest first.
        self._holders: defaultdict[str, list[Job]] = defaultdict(list)
        self._presence: defaultdict[str, Presence] = defaultdict(Presence)
        self._vacated_s: dict[str, float] = {}

    def request(self, job_id: str) -> Request | None:
        return self._announced.get(job_id) or (self._pods or {}).get(job_id)

    def set_pods(self, pods: Mapping[str, Request] | None) -> None:
        """All of the node's pods that are known, by job id. None when no API server is watched."""
        self._pods = pods

    def start(self, request: Request) -> None:
        job_id = request.job.id
        if request.start_wall_s < self._ended_wall_s.get(job_id, 0.0):
            return  # The prolog of a short job was overtaken by its epilog.
        self._forget(job_id)
        self._announced[job_id] = request
        self._hand_over(request)
        if len(self._announced) > MAX_JOBS:
            self._forget(next(iter(self._announced)))

    def end(self, job_id: str, now: Instant) -> tuple[str, ...]:
        """Forget the job, and name the GPUs that it was given or was last seen on."""
        job = _slurm(job_id)
        uuids = tuple(
            uuid for uuid in self._cards if job in self._presence[uuid].jobs or job in self._holders[uuid]
        )
        self._forget(job_id)
        self._ended_wall_s[job_id] = now.wall_s
        if len(self._ended_wall_s) > MAX_JOBS:
            del self._ended_wall_s[next(iter(self._ended_wall_s))]
        for uuid in uuids:
            self._presence[uuid].remove(job)
            self._vacated_s[uuid] = now.monotonic_s
        return uuids

    def expire(self, now: Instant) -> None:
        """A job well past its limit loses its claim to GPUs, and is forgotten once its processes go too."""
        for job_id, known in list(self._announced.items()):
            if known.end_wall_s is None or now.wall_s <= known.end_wall_s + OVERDUE_S:
                continue
            self._forget(job_id)
            if any(_slurm(job_id) in presence.jobs for presence in self._presence.values()):
                self._announced[job_id] = replace(known, gpus=Allocation())

    def attribute(
        self, card: Card, jobs: tuple[Job, ...] | None, now_s: float, *, busy: bool
    ) -> tuple[Job, ...] | None:
        """Note which jobs have processes on the GPU, and return them under the names that `_names` gives.

        `jobs` is None if the GPU's processes could not be listed.
        """
        if self._cards.get(card.uuid) != card:
            self._meet(card)
        if self._announced and jobs:
            jobs = tuple(dict.fromkeys(name for job in jobs for name in self._names(job, card.uuid)))
            self._drop_predecessors(card.uuid, jobs)
        self._presence[card.uuid].update(jobs, now_s, busy=busy)
        return jobs

    def renamed(self, use_by_job: Mapping[Job, float], uuid: str) -> dict[Job, float]:
        """The same use of a GPU, under the names that `attribute` gives its jobs."""
        renamed: defaultdict[Job, float] = defaultdict(float)
        for job, use in use_by_job.items():
            names = self._names(job, uuid)
            for name in names:
                renamed[name] += use / len(names)
        return dict(renamed)

    def occupancy(self, uuid: str, now: Instant) -> Occupancy:
        """The jobs with a process on the GPU, or else those that were given it."""
        presence = self._presence[uuid]
        jobs = presence.jobs or self._holders[uuid]
        tenants = {job: self._tenant(job, now) for job in jobs}
        lead = tenants[presence.lead or jobs[-1]] if jobs else None
        just_vacated = uuid in self._vacated_s and now.monotonic_s - self._vacated_s[uuid] < VACATED_S
        return Occupancy(tuple(tenants.values()), lead, just_vacated)

    def _tenant(self, job: Job, now: Instant) -> Tenant:
        if request := self.request(job.id):
            return Tenant(job, request, near_limit=is_near_limit(request, now))
        return Tenant(job, awaited=job.kind is JobKind.POD and self._pods is not None)

    def _names(self, job: Job, uuid: str) -> Sequence[Job]:
        """The jobs to book a process's work to: its own, or else the Slurm jobs that were given its GPU.

        A job's own name is better evidence than an allocation, which may be shared or stale.
        """
        holders = self._holders[uuid]
        if job.kind is JobKind.PROCESS:
            return holders or [job]
        if job.kind is JobKind.POD or job.id.isdigit():
            return [job]
        return (
            # From Slurm 26.05 a cgroup has an opaque id (SLUID) in place of the job's number. The job is the
            # one announced with that alias, or else any holder whose prolog gave no alias.
            [known.job for known in self._announced.values() if known.alias == job.id]
            or [holder for holder in holders if not self._announced[holder.id].alias]
            or [job]
        )

    def _drop_predecessors(self, uuid: str, present: Sequence[Job]) -> None:
        """A job with no process on a GPU where a later one runs has left it, though no epilog said so."""
        holders = self._holders[uuid]
        first = next((place for place, holder in enumerate(holders) if holder in present), 0)
        del holders[:first]

    def _meet(self, card: Card) -> None:
        """Take in a new or changed card, and work out again which jobs were given each GPU.

        Slurm may number GPUs by their places among the others, so one card can move every allocation.
        """
        self._cards[card.uuid] = card
        self._holders.clear()
        for request in self._announced.values():
            self._hand_over(request)

    def _hand_over(self, request: Request) -> None:
        """Add the job to the holders of each GPU that its allocation certainly names."""
        gpus = certain_part(request.gpus, self._cards.values())
        for uuid, card in self._cards.items():
            if gpus.includes(card, self._cards.values()):
                self._holders[uuid].append(request.job)

    def _forget(self, job_id: str) -> None:
        if self._announced.pop(job_id, None):
            for holders in self._holders.values():
                holders[:] = [holder for holder in holders if holder.id != job_id]


def is_near_limit(job: Request, now: Instant) -> bool:
    if job.end_wall_s is None:
        return False
    margin_s = max(NEAR_LIMIT_SHARE * (job.end_wall_s - job.start_wall_s), NEAR_LIMIT_MIN_S)
    return now.wall_s >= job.end_wall_s - margin_s


def _slurm(job_id: str) -> Job:
    return Job(job_id, JobKind.SLURM)
