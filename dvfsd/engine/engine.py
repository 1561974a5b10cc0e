"""The whole node's bookkeeping and decisions, with no threads, no I/O and no clock of its own.

The daemon, `replay`, `verify` and the benchmarks all step this one engine.

Each cycle takes the GPUs' observations, works out their terms, has the policy decide, and books the
observations in the ledger of energy and time. A GPU's terms are what the policy may do with it, given the
configuration, the schedule, its jobs and any hold. A hold is a demand for full speed. A lever is the driver's
control that sets a cap. A clock floor is the lowest clock that keeps an inference server's latency targets.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.instant import Instant
from dvfsd.config.matching import CardConfig, for_card, lever_of
from dvfsd.config.records import Mode, Profile, Server
from dvfsd.config.schema import Config, Schedule
from dvfsd.engine.holds import Hold
from dvfsd.engine.schedule import window_at
from dvfsd.engine.servers import Servers
from dvfsd.engine.snapshot import GpuSnapshot, Health, Snapshot
from dvfsd.engine.terms import requested_servers, resolve_terms, with_targets
from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Lever
from dvfsd.jobs.records import Job
from dvfsd.jobs.registry import JobRegistry, Occupancy
from dvfsd.jobs.request import Request
from dvfsd.ledger.ledger import Ledger
from dvfsd.policy.node import Policy
from dvfsd.policy.power.budgets import power_budgets
from dvfsd.policy.power.share import PowerState, share_power
from dvfsd.policy.reasons import Cause
from dvfsd.policy.records import Decision, Estimate, PowerBudget, Terms
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import POLL_S, SLOW_POLL_S
from dvfsd.servers.records import Demand, ServerReading

# Terms are worked out again at once when a job, a hold or a card changes. Time alone moves them too (a
# job's time limit, a schedule's window), but nothing there is urgent.
TERMS_LIFETIME_S = 1.0
_PENDING = Decision(FULL_SPEED, "The setting that was chosen was not in force yet.", cause="pending")


class ProfileSource(Protocol):
    def for_card(self, card: Card, card_config: CardConfig, /) -> Profile: ...


class Condition(Struct, frozen=True):
    """What only the code that talks to a GPU can know about it."""

    down: str = ""  # Why no usable samples arrive.
    write_problem: str = ""
    refused: frozenset[Lever] = frozenset()
    other_owner: str = ""  # A clause on another program that controls its clock, if one does.
    clock_changes: int = 0
    write_failures: int = 0


@dataclass(slots=True)
class _Gpu:
    configured: Terms  # Its terms by the configuration alone.
    condition: Condition
    observation: Observation | None = None
    # The jobs that the scheduler gave it to, whether or not they have a process on it.
    allocated_to: tuple[Job, ...] = ()
    # Its jobs as their processes last showed them, before the registry renamed any.
    found: tuple[Job, ...] = ()
    estimate: Estimate = field(default_factory=Estimate)  # The estimate for its latest observation.
    in_force: Decision = _PENDING  # The latest decision whose setting was seen on the card.
    # What `resolve_terms` was last given, and its result. It is a pure function, and they seldom change.
    resolved: tuple[object, Terms] | None = None


class Engine:
    def __init__(self, config: Config, profiles: ProfileSource) -> None:
        self.config = config
        self.ledger = Ledger()
        self.registry = JobRegistry()
        self.terms: Mapping[str, Terms] = {}
        self.power_budgets: tuple[PowerBudget, ...] = ()
        self._profiles = profiles
        self._job_servers: list[Server] = []
        self._servers = Servers()
        self._servers.follow(config, ())
        self._gpus: dict[str, _Gpu] = {}
        self._cards: tuple[Card, ...] = ()
        self._holds: Sequence[Hold] = ()
        self._window: Schedule | None = None
        self._terms_due_s = -math.inf
        self._policy = Policy()
        self._power = PowerState()
        self._decisions: dict[str, Decision] = {}
        self._wall_s = 0.0

    @property
    def cards(self) -> tuple[Card, ...]:
        return self._cards

    @property
    def servers(self) -> tuple[Server, ...]:
        """The inference servers whose readings the engine wants."""
        return self._servers.wanted

    @property
    def server_demands(self) -> dict[str, Demand]:
        """What each server's reader needs to know of its GPUs, by url."""
        return self._servers.demands(self.terms) if self._servers.wanted else {}

    @property
    def poll_s(self) -> float:
        """The time between polls, which is short unless every tuned GPU is under a latency target.

        Fast polls are needed to time brief measurements, to keep a power budget and to see new work in deep
        idle. Under a latency target, the server's scrapes set the pace. The exception is a card without GPM
        (NVML's fine counters) during a reference, the brief uncapped run that a cap is compared with. Such a
        card shows its power and its mix of work only for the instant of each poll.
        """
        for uuid, terms in self.terms.items():
            if terms.mode is Mode.CONTROL and not terms.clock_floor:
                return POLL_S
            in_reference = self._decisions.get(uuid, _PENDING).cause == Cause.REFERENCE
            if in_reference and Counter.GPM not in terms.card.counters:
                return POLL_S
        asleep = any(decision.setting.memory_mhz for decision in self._decisions.values())
        return POLL_S if not self.terms or asleep or (self.power_budgets and self.budgeted) else SLOW_POLL_S

    @property
    def budgeted(self) -> set[str]:
        """The GPUs whose limits a power budget sets. A GPU that is only observed is merely counted."""
        covered = {uuid for budget in self.power_budgets for uuid in budget.uuids}
        return {uuid for uuid, terms in self.terms.items() if uuid in covered and terms.mode is Mode.CONTROL}

    def add(self, card: Card) -> None:
        """Take a GPU on. One that is known already keeps its totals and what was learned about it."""
        configured = self._configured_terms(card)
        self._gpus.setdefault(card.uuid, _Gpu(configured, Condition())).configured = configured
        self._cards_changed()

    def remove(self, uuid: str) -> None:
        del self._gpus[uuid]
        self._servers.forget(uuid)
        self._cards_changed()

    def configure(self, config: Config, profiles: ProfileSource) -> None:
        self.config, self._profiles = config, profiles
        self._servers.follow(config, self._job_servers)
        for gpu in self._gpus.values():
            gpu.configured = self._configured_terms(gpu.configured.card)
        self._cards_changed()

    def set_pods(self, pods: Mapping[str, Request] | None) -> None:
        self.registry.set_pods(pods)
        self.invalidate()

    def set_holds(self, holds: Sequence[Hold]) -> None:
        self._holds = holds
        self.invalidate()

    def set_condition(self, uuid: str, condition: Condition) -> None:
        gpu = self._gpus[uuid]
        if condition != gpu.condition:
            gpu.condition = condition
            self.invalidate()

    def invalidate(self) -> None:
        """Have the next cycle work out every GPU's terms again."""
        self._terms_due_s = -math.inf

    def cycle(
        self, observations: Sequence[Observation], now: Instant, readings: Sequence[ServerReading] = ()
    ) -> dict[str, Decision]:
        """Take what was observed since the last cycle, and decide for every GPU."""
        observations = [self._attribute(observation) for observation in observations]
        floors_moved = self._servers.take(readings, observations, now.monotonic_s)
        if floors_moved or now.monotonic_s >= self._terms_due_s:
            self._resolve_terms(now)
        estimates = self._policy.observe(self.terms, observations)
        decisions = self._policy.decide(self.terms, now)
        self._power, decisions = share_power(
            self._power, self.power_budgets, self.terms, observations, decisions, now
        )
        for observation, estimate in zip(observations, estimates, strict=True):
            self._book(observation, estimate, decisions[observation.uuid], now)
        self._decisions, self._wall_s = decisions, now.wall_s
        return decisions

    def snapshot(self, health: Health | None = None) -> Snapshot:
        return Snapshot(
            wall_s=self._wall_s,
            gpus=tuple(self._gpu_snapshot(card.uuid) for card in self._cards),
            jobs=self.ledger.recent_jobs(),
            power_budgets=self.power_budgets,
            servers=self._servers.snapshots(),
            health=replace(
                health or Health(),
                schedule=self._window.name if self._window else "",
                policy_errors=self._policy.errors,
            ),
        )

    def _cards_changed(self) -> None:
        cards = (gpu.configured.card for gpu in self._gpus.values())
        self._cards = tuple(sorted(cards, key=lambda card: card.index))
        self.power_budgets = power_budgets(self.config, self._cards, self._window)
        self.invalidate()

    def _configured_terms(self, card: Card) -> Terms:
        settings, lever = for_card(self.config, card), lever_of(card, self.config)
        wanted = settings.lever or lever
        return Terms(
            card=card,
            profile=self._profiles.for_card(card, settings),
            lever=lever,
            mode=settings.mode,
            policy=settings.policy,
            slowdown_budget=settings.slowdown_budget,
            slowdown_of=settings.slowdown_of,
            latency_sensitive=settings.latency_sensitive,
            tune_graphics=settings.tune_graphics,
            deep_idle_after_s=settings.deep_idle_after,
            host_w=settings.host_watts_per_gpu,
            hold="" if lever is wanted else f"it lacks the configured lever, {wanted.value}",
        )

    def _attribute(self, observation: Observation) -> Observation:
        """Note a GPU's latest observation, and return it with its jobs under the names that are booked.

        The registry books a bare process to the Slurm job that was given its GPU.
        """
        gpu = self._gpus[observation.uuid]
        gpu.found = observation.jobs or gpu.found
        card = gpu.configured.card
        jobs = self.registry.attribute(card, observation.jobs, observation.end_s, busy=observation.is_busy)
        if jobs != observation.jobs:
            observation = replace(observation, jobs=jobs)
        if use := observation.use_by_job:
            observation = replace(observation, use_by_job=self.registry.renamed(use, card.uuid))
        if gpu.observation is None or observation.jobs != gpu.observation.jobs:
            self.invalidate()
        gpu.observation = observation
        return observation

    def _book(self, observation: Observation, estimate: Estimate, decision: Decision, now: Instant) -> None:
        """Add an observation to the ledger, with the decision whose setting was in force during it."""
        gpu = self._gpus[observation.uuid]
        gpu.estimate = estimate
        # A decision that changes the setting explains later observations, and not the one that led to it. So
        # this takes the newest decision whose setting is the observed one.
        for candidate in (decision, self._decisions.get(observation.uuid), gpu.in_force):
            if candidate and candidate.setting == observation.setting:
                in_force = gpu.in_force = candidate
                break
        else:
            in_force = _PENDING
        # A job pays for a GPU that it was given and leaves empty, though to the policy that GPU is empty.
        if not observation.jobs and gpu.allocated_to:
            observation = replace(observation, jobs=gpu.allocated_to)
        # The answers are the requests and tokens that its servers delivered. An observation with no length is
        # not booked, so they wait for the next.
        answers = self._servers.take_answers(observation.uuid) if observation.window_s else {}
        self.ledger.add(observation, estimate, in_force, self.terms[observation.uuid], now.wall_s, answers)

    def _resolve_terms(self, now: Instant) -> None:
        self.registry.expire(now)
        if (window := window_at(self.config, now.wall_s)) != self._window:
            self._window = window
            self.power_budgets = power_budgets(self.config, self._cards, self._window)
        occupancies = {card.uuid: self.registry.occupancy(card.uuid, now) for card in self._cards}
        if (requested := requested_servers(occupancies.values(), self.config.jobs)) != self._job_servers:
            self._job_servers = requested
            self._servers.follow(self.config, requested)
        self.terms = {uuid: self._terms_of(uuid, occupancy) for uuid, occupancy in occupancies.items()}
        self._terms_due_s = now.monotonic_s + TERMS_LIFETIME_S

    def _terms_of(self, uuid: str, occupancy: Occupancy) -> Terms:
        gpu = self._gpus[uuid]
        job_ids = [job.id for job in occupancy.jobs]
        gpu.allocated_to = tuple(tenant.job for tenant in occupancy.tenants if tenant.request)
        terms = gpu.configured
        held = next((hold.clause for hold in self._holds if hold.covers(uuid, job_ids)), "")
        if why := held or gpu.condition.other_owner or gpu.condition.down:
            terms = replace(terms, hold=why)
        if terms.lever in gpu.condition.refused:
            terms = replace(
                terms, lever=Lever.NONE, hold=f"the driver refused its lever, {terms.lever.value}"
            )
        if Lever.MEMORY_LOCK in gpu.condition.refused:
            terms = replace(terms, deep_idle_barred=True)
        inputs = terms, self.config, occupancy, self._window
        if gpu.resolved is None or gpu.resolved[0] != inputs:
            gpu.resolved = inputs, resolve_terms(*inputs)
        terms = gpu.resolved[1]
        # A server's job is found from the process on its port, but the registry may have renamed that job to
        # the GPU's Slurm job. If the GPU has only one job, each id that was found there stands for that one.
        renamed = {job.id: job_ids[0] for job in gpu.found} if len(job_ids) == 1 else {}
        served = self._servers.place(terms.card, renamed | {job_id: job_id for job_id in job_ids})
        return with_targets(terms, self.config, occupancy, served)

    def _gpu_snapshot(self, uuid: str) -> GpuSnapshot:
        gpu = self._gpus[uuid]
        return GpuSnapshot(
            terms=self.terms.get(uuid, gpu.configured),
            up=gpu.observation is not None and not gpu.condition.down,
            problem=gpu.condition.down or gpu.condition.write_problem,
            observation=gpu.observation,
            decision=self._decisions.get(uuid),
            estimate=gpu.estimate,
            totals=self.ledger.totals(uuid),
            class_totals=self.ledger.class_totals(uuid),
            clock_changes=gpu.condition.clock_changes,
            write_failures=gpu.condition.write_failures,
            other_owner=bool(gpu.condition.other_owner),
            refused=gpu.condition.refused,
        )
