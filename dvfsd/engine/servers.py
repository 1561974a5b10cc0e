"""The inference servers on the node: which GPUs each one has, and how it has done lately.

A server's floor is the lowest clock that keeps its latency targets. Its page is the metrics that it serves,
and a scrape reads that page once. A server is tied to a GPU by the configuration's `match`, or else because
the job that listens on its port, or that asked for it, runs there.

Deep idle locks an idle GPU's clocks at their lowest, so the next request waits for the GPU to wake. A
server's answers are the counts of the requests and tokens that it delivered.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from dvfsd.config.matching import matches, servers_here
from dvfsd.config.records import Latency, Server
from dvfsd.config.schema import Config, Match
from dvfsd.engine.answers import answers_in
from dvfsd.engine.snapshot import ServerSnapshot
from dvfsd.estimate.records import Load, Traffic
from dvfsd.gpu.records import Card
from dvfsd.ledger.records import Answers
from dvfsd.policy.deep_idle import WAKE_S
from dvfsd.policy.latency.floor import Control, advance, unmeasured
from dvfsd.policy.latency.tails import worst_tails
from dvfsd.policy.latency.traffic import advance_load, traffic_of
from dvfsd.policy.records import ClockFloor, FloorCause, Serving, Terms
from dvfsd.sampler.records import Observation
from dvfsd.servers.records import STEPS_LABEL, Demand, Labels, ServerReading, Timing

RECENT_S = 60.0  # A target is for the mean over a minute.
# A scrape that takes this long is stuck where it has no time limit, as in DNS, since it would otherwise have
# given up.
SILENT_S = 5.0
STUCK = f"no scrape of it has ended for {SILENT_S:g} s. Check that its host's name resolves."
BUSY_S = 1.0  # A GPU counts as busy for this long after it was seen to be, which spans a slow poll.
# A server's pattern of traffic is judged this often, since each judgement goes through a minute of readings.
TRAFFIC_S = 5.0
# A server is idle once its GPUs have had no work for this long. That outlasts a slow scrape's wait, so that
# the last request's figures are read first.
IDLE_S = 3.0


class Served(Struct, frozen=True):
    """A server, as it bears on one of its GPUs."""

    url: str
    job_id: str  # Empty when only the configuration ties the GPU to the server.
    floor: ClockFloor
    serving: Serving
    shared: bool  # Its job has another process there, which is none of the server's.
    has_room_to_wake: bool = False  # Its targets would be kept by a request that met deep idle.


@dataclass(slots=True)
class _Tracked:
    server: Server
    match: Sequence[Match]
    job_id: str  # The job that asked for it, or else that of the last process found on its port.
    control: Control  # The state of the controller that sets its floor.
    peer_ids: Sequence[str] = ()  # Every job that asked for this page, as a leader and its workers do.
    # The pids of its own processes on GPUs. It is empty if they cannot be told from the rest of its job's.
    family: frozenset[int] = frozenset()
    uuids: set[str] = field(default_factory=set)
    # The GPUs in `uuids` that have work, none of which is its job's.
    foreign_uuids: set[str] = field(default_factory=set)
    user_trusted: bool = True  # Whether the user on its port may steer the GPUs of other jobs.
    problem: str = ""  # What is wrong with its metrics page, if anything.
    due_s: float | None = None  # When its next scrape starts.
    # Its latest readings, back to when its page last had no figures.
    recent: deque[ServerReading] = field(default_factory=deque)
    recent_j: deque[float] = field(default_factory=deque)  # `energy_j` as each of those arrived.
    tokens: float = 0.0
    energy_j: float = 0.0
    active_s: float = -math.inf  # When its page last showed work, plus the wait until the next scrape.
    # The mean of each latency in the last scrape that timed it.
    last_means_s: dict[Latency, float] = field(default_factory=dict)
    # The tokens and requests that it has delivered, and that the history has not yet taken.
    unbooked: Answers = field(default_factory=Answers)
    traffic: Traffic = Traffic.REPLIES
    traffic_s: float = -math.inf  # When that was last worked out.
    load: Load = field(default_factory=Load)

    @property
    def suspect(self) -> bool:
        """Whether an untrusted user is on its port, and so would steer other people's work."""
        return bool(self.foreign_uuids) and not self.user_trusted

    @property
    def has_room_to_wake(self) -> bool:
        """Whether its targets would be kept by a request that met its GPUs in deep idle.

        The whole delay may fall on one request or one token, and its GPUs may wake one after another.
        """
        delay_s = WAKE_S * len(self.uuids)
        return not self.problem and all(
            self.last_means_s.get(latency, math.inf) + delay_s <= target_s
            for latency, target_s in self.server.strictest_s.items()
        )

    @property
    def unloaded(self) -> bool:
        """Whether it is a model that its router has not loaded."""
        return bool(self.recent) and self.recent[-1].unloaded


class Servers:
    def __init__(self) -> None:
        self.wanted: tuple[Server, ...] = ()
        self._tracked: dict[str, _Tracked] = {}
        self._cards: dict[str, Card] = {}
        self._caps_mhz: dict[str, int | None] = {}  # The cap in force on each GPU.
        self._pids: dict[str, frozenset[int]] = {}  # By GPU.
        self._busy_s: dict[str, float] = {}  # By GPU, when it was last busy.
        self._stirred_s: dict[str, float] = {}  # By GPU, when it last had any work, or could not tell.
        self._now_s = -math.inf

    def follow(self, config: Config, requested: Sequence[Server]) -> None:
        """Track the configured servers, and those that jobs ask for.

        The operator's entry for a url outranks a job's. An unchanged one keeps what is known of it.
        """
        entries = [(entry.server, entry.match) for entry in servers_here(config)]
        before, self._tracked = self._tracked, {}
        for server, match in entries + [(each, ()) for each in requested]:
            known = before.get(server.url)
            if known is None or (known.server, known.match) != (server, match):
                known = _Tracked(server, match, server.job_id, unmeasured(server))
            known.peer_ids = [each.job_id for each in requested if server.job_id and each.url == server.url]
            self._tracked.setdefault(server.url, known)
        self.wanted = tuple(tracked.server for tracked in self._tracked.values())

    def place(self, card: Card, names: Mapping[str, str]) -> list[Served]:
        """Work out which servers are on a GPU.

        `names` maps every id that the GPU's jobs go by to the one in the registry.
        """
        self._cards[card.uuid] = card
        served, pids = [], self._pids.get(card.uuid, frozenset())
        families = frozenset().union(*(tracked.family for tracked in self._tracked.values()))
        for url, tracked in self._tracked.items():
            tracked.uuids.discard(card.uuid)
            tracked.foreign_uuids.discard(card.uuid)
            own_ids = {names[each] for each in (tracked.job_id, *tracked.peer_ids) if each in names}
            if tracked.family and tracked.family.isdisjoint(pids):  # Its job does other work here.
                continue
            is_here = any(matches(each, card) for each in tracked.match) if tracked.match else bool(own_ids)
            if is_here:
                tracked.uuids.add(card.uuid)
                if names and not own_ids:
                    tracked.foreign_uuids.add(card.uuid)
                # An untrusted user's page may steer only that user's own job. Any other GPU gets the floor of
                # an unmeasured server, which is full speed.
                trusted = own_ids or tracked.user_trusted
                control = tracked.control if trusted else unmeasured(tracked.server)
                serving = Serving(tracked.traffic, control.used, tracked.load)
                shared = bool(tracked.family and pids - families)
                room = bool(trusted) and tracked.has_room_to_wake
                served += [
                    Served(url, job_id, control.floor, serving, shared, room) for job_id in own_ids or [""]
                ]
        # llama.cpp's router has a page for each model. One that is not loaded must not keep the GPU at full
        # speed while another is.
        return [each for each in served if not self._tracked[each.url].unloaded] or served

    def forget(self, uuid: str) -> None:
        self._pids.pop(uuid, None)
        for tracked in self._tracked.values():
            tracked.uuids.discard(uuid)
            tracked.foreign_uuids.discard(uuid)

    def take(self, readings: Sequence[ServerReading], seen: Sequence[Observation], now_s: float) -> bool:
        """Take in new scrapes and observations, and return whether `place` must be called again at once.

        That is so when a server's floor has moved, or the job or the trust of the user on its port has
        changed.
        """
        self._now_s = now_s
        for observation in seen:
            self._observe(observation)
        heard = [reading for reading in readings if reading.url in self._tracked]
        waits_s = {reading.url: reading.wait_s for reading in heard}
        for url, tracked in self._tracked.items():
            if tracked.due_s is None or url in waits_s:
                tracked.due_s = now_s + waits_s.get(url, 0.0)
            elif now_s - tracked.due_s > SILENT_S and tracked.problem != STUCK:
                # An overdue scrape gives no reading, so one is made up that reports the problem.
                heard.append(ServerReading(url, now_s, problem=STUCK, user_trusted=tracked.user_trusted))
        changed = False
        for reading in heard:
            tracked = self._tracked[reading.url]
            before = (tracked.control.floor, tracked.job_id, tracked.user_trusted)
            self._note(tracked, reading)
            changed |= before != (tracked.control.floor, tracked.job_id, tracked.user_trusted)
        return changed

    def demands(self, terms: Mapping[str, Terms]) -> dict[str, Demand]:
        """What each server's reader needs to know of its GPUs, by url.

        A server is urgent if its readings set a clock, and busy if its GPUs have work that no other server's
        page accounts for.
        """
        active: dict[str, set[str]] = defaultdict(set)  # By GPU, the servers whose pages show work.
        for url, tracked in self._tracked.items():
            for uuid in tracked.uuids if self._now_s - tracked.active_s < SILENT_S else ():
                active[uuid].add(url)
        pids = frozenset().union(*self._pids.values())
        return {
            url: Demand(
                pids=pids,
                urgent=tracked.control.floor.cause is not FloorCause.UNMEASURED
                and any(terms[uuid].clock_floor for uuid in tracked.uuids),
                busy=any(
                    self._now_s - self._busy_s.get(uuid, -math.inf) < BUSY_S and active[uuid] <= {url}
                    for uuid in tracked.uuids
                ),
                idle=all(
                    self._now_s - self._stirred_s.get(uuid, -math.inf) > IDLE_S for uuid in tracked.uuids
                ),
            )
            for url, tracked in self._tracked.items()
        }

    def take_answers(self, uuid: str) -> dict[str, Answers]:
        """By name, the servers on a GPU, each with what it has delivered since any of its GPUs last asked."""
        taken: dict[str, Answers] = {}
        for tracked in self._tracked.values():
            if uuid in tracked.uuids:
                name = tracked.server.name
                taken[name], tracked.unbooked = taken.get(name, Answers()) + tracked.unbooked, Answers()
        return taken

    def snapshots(self) -> tuple[ServerSnapshot, ...]:
        return tuple(map(_snapshot, self._tracked.values()))

    def _observe(self, observation: Observation) -> None:
        self._pids[observation.uuid] = observation.pids
        if observation.is_busy:
            self._busy_s[observation.uuid] = self._now_s
        if observation.busy_share != 0:
            self._stirred_s[observation.uuid] = self._now_s
        sharing = [tracked for tracked in self._tracked.values() if observation.uuid in tracked.uuids]
        for tracked in sharing:
            self._caps_mhz[observation.uuid] = observation.setting.cap_mhz
            if tracked.recent:  # Energy counts only while tokens do.
                energy_j = (observation.energy_j or 0.0) / len(sharing)
                tracked.energy_j += energy_j
                tracked.unbooked += Answers(token_energy_joules=energy_j)

    def _note(self, tracked: _Tracked, reading: ServerReading) -> None:
        """Take in one scrape: update the last minute's readings, move the floor, and count the answers."""
        tracked.problem, recent = reading.problem or reading.unmeasured, tracked.recent
        # A long gap between readings comes, for example, when the daemon was stopped for a while.
        paused = recent and reading.end_s - recent[-1].end_s > recent[-1].wait_s + SILENT_S
        if reading.listener:
            tracked.job_id, tracked.family = reading.listener.id, reading.family
        tracked.user_trusted = reading.user_trusted
        if reading.problem or paused:
            tracked.recent.clear()
            tracked.recent_j.clear()
        if tracked.problem or paused or reading.unloaded:
            tracked.control = unmeasured(tracked.server, tracked.control)
        if reading.problem:
            return
        if reading.running or reading.tokens or reading.timings:
            tracked.active_s = self._now_s + reading.wait_s
        tracked.last_means_s |= _means_s([reading])
        tracked.tokens += reading.tokens
        tracked.load = advance_load(tracked.load, recent[-1] if recent else reading, reading)
        tracked.recent.append(reading)
        tracked.recent_j.append(tracked.energy_j)
        while reading.end_s - tracked.recent[0].end_s >= RECENT_S:
            tracked.recent.popleft()
            tracked.recent_j.popleft()
        if not tracked.problem and not reading.unloaded:
            cap_ratio = min(map(self._cap_ratio, tracked.uuids), default=1.0)
            tracked.control = advance(tracked.control, tracked.server, tracked.recent, cap_ratio)
            if reading.end_s - tracked.traffic_s >= TRAFFIC_S:
                tracked.traffic, tracked.traffic_s = traffic_of(tracked.recent), reading.end_s
        if tracked.uuids:
            tracked.unbooked += answers_in(reading, tracked.server, tracked.control.slow)

    def _cap_ratio(self, uuid: str) -> float:
        """The GPU's cap as a share of its top clock, which is 1 with no cap."""
        cap_mhz = self._caps_mhz.get(uuid)
        return cap_mhz / self._cards[uuid].clocks_mhz[-1] if cap_mhz else 1.0


def _problem(tracked: _Tracked) -> str:
    if tracked.problem or tracked.unloaded or not tracked.recent:
        return tracked.problem
    if tracked.suspect:
        return "the job on its port is not the one on its GPUs. If it is the server, name its `user`."
    if tracked.uuids:
        return ""
    if tracked.match:
        return "its `match` selects no GPU here. Correct it: `dvfsd doctor` lists the GPUs."
    return "the job on its port uses no GPU here, as when a container's port is forwarded. Give it a `match`."


def _means_s(readings: Sequence[ServerReading]) -> dict[Latency, float]:
    """Each latency's mean over these readings, in the model, engine or priority where it is worst.

    A time that dvfsd worked out from a count of decode steps is rough, so it is used only if the server
    reports none of its own.
    """
    totals: dict[tuple[Latency, Labels], Timing] = defaultdict(Timing)
    for reading in readings:
        for stream, timing in reading.timings.items():
            totals[stream] += timing
    # Later items overwrite earlier ones, so each latency keeps its highest mean of the preferred kind.
    ranked = sorted(
        (STEPS_LABEL not in labels, total.seconds / total.count, latency)
        for (latency, labels), total in totals.items()
    )
    worst_s = {latency: mean_s for _, mean_s, latency in ranked}
    return {latency: worst_s[latency] for latency in Latency if latency in worst_s}


def _snapshot(tracked: _Tracked) -> ServerSnapshot:
    recent = tracked.recent
    # The energy is counted from the end of the first reading, so that reading's tokens are left out too.
    tokens = sum(reading.tokens for reading in recent) - recent[0].tokens if recent else 0.0
    energy_j = tracked.recent_j[-1] - tracked.recent_j[0] if recent else 0.0
    return ServerSnapshot(
        server=tracked.server,
        up=bool(recent) and not _problem(tracked),
        problem=_problem(tracked),
        engine=recent[-1].engine if recent else "",
        models=tuple(sorted(recent[-1].models)) if recent else (),
        uuids=tuple(sorted(tracked.uuids)),
        floor=tracked.control.floor if tracked.uuids else None,
        means_s=_means_s(recent),
        waiting=sum(recent[-1].queues.values()) if recent else None,
        token_j=energy_j / tokens if tokens and energy_j else None,
        tails=worst_tails(tracked.control.tails) if any(each.lateness for each in recent) else {},
        how_to_add_an_edge=recent[-1].how_to_add_an_edge if recent else "",
        tokens=tracked.tokens,
        energy_j=tracked.energy_j,
    )
