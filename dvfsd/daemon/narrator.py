"""Logging each change in the daemon's state, with a limit on the rate for a state that keeps changing."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from dvfsd.daemon.control.status import cause_of, without_target
from dvfsd.engine.snapshot import GpuSnapshot, ServerSnapshot, Snapshot
from dvfsd.gpu.records import Lever
from dvfsd.sampler.energy import disagreement

log = logging.getLogger(__name__)

# One topic gets at most `BURST` lines in any `BURST_S` seconds. Its next line then gives its latest state.
BURST = 6
BURST_S = 600.0

_Key = tuple[str, int | str]  # A kind of topic, and the GPU's index or the server's url that it is about.


@dataclass
class _Topic:
    """One thing that is logged about, such as whether GPU 3 is up."""

    seen: str = ""  # Its latest state.
    logged: str = ""  # Its state in the last line that was logged.
    unlogged_changes: int = 0
    # These are the times of its last `BURST` lines, oldest first.
    logged_s: deque[float] = field(default_factory=lambda: deque([-math.inf] * BURST, maxlen=BURST))


# Decisions with these causes are not logged. The adaptive policy routinely runs at a reference clock or a
# probe clock to measure a job, and a gap in the data is either brief or has a line of its own.
UNLOGGED_CAUSES = frozenset({"reference", "probe", "no_data"})


class Narrator:
    """Compares each snapshot with what was last logged, and logs the differences."""

    def __init__(self) -> None:
        self._topics: defaultdict[_Key, _Topic] = defaultdict(_Topic)
        self._now_s = 0.0

    def review(self, snapshot: Snapshot, now_s: float) -> None:
        self._now_s, health = now_s, snapshot.health
        waiting = health.driver_problem and f"{health.driver_problem} Waiting for the driver."
        self._log_problem(("driver", 0), "", waiting, "the NVIDIA driver is open")
        pending = "some settings could not be undone; they stay in the journal and are retried"
        self._log_problem(
            ("journal", 0), "", pending if health.pending_restores else "", "every setting is undone"
        )
        self._log_problem(("pods", 0), "", health.pods_problem, "the Kubernetes API answers again")
        schedule = f"schedule {health.schedule} is in force" if health.schedule else "no schedule is in force"
        self._log_change(("schedule", 0), health.schedule, logging.INFO, schedule)
        losses = health.history_losses
        self._log_growth(("lost", 0), losses.lost_j, "history has lost {} J since the start")
        merged = "history has kept {} entries without their cap or job since the start, to save memory"
        self._log_growth(("merged", 0), losses.merged_entries, merged)
        for index, why in health.unopened_gpus.items():
            self._log_problem(("down", index), f"GPU {index}: ", f"down: {why}", "")
        self._review_servers(snapshot.servers)
        if not health.detached:  # The GPUs are not down if the operator has had the driver closed.
            for gpu in snapshot.gpus:
                self._review_gpu(gpu)

    def _review_servers(self, servers: Iterable[ServerSnapshot]) -> None:
        """Log the servers' problems.

        A server that has gone is forgotten, since pods come and go without end.
        """
        gone = {key for key in self._topics if key[0] == "server"}
        for each in servers:
            url, problem = each.server.url, each.problem and without_target(each.server, each.problem)
            self._log_problem(("server", url), "", problem, f"the server {url} has its target again")
            gone.discard(("server", url))
        for key in gone:
            del self._topics[key]

    def _review_gpu(self, gpu: GpuSnapshot) -> None:
        terms, card = gpu.terms, gpu.terms.card
        prefix = f"GPU {card.index}: "
        setup = f"{card.name} ({card.uuid}), mode {terms.mode.value}, lever {terms.lever.value}"
        setup += f", profile {terms.profile.name}, policy {terms.policy.value}"
        self._log_change(("setup", card.index), setup, logging.INFO, prefix + setup)
        if not gpu.up:
            if gpu.problem:
                self._log_problem(("down", card.index), prefix, f"down: {gpu.problem}", "")
            return
        self._log_problem(("down", card.index), prefix, "", "up again")
        gaps = prefix + "no readings for {} s in all, which count as no job's and no class's time"
        self._log_growth(("gap", card.index), gpu.totals.gap_s, gaps)
        self._review_writes(gpu, prefix)
        doubt = gpu.observation.doubt if gpu.observation else ""
        self._log_problem(("doubt", card.index), prefix, doubt, "its counters can be believed again")
        self._review_energy(gpu, prefix)
        contested = f"left alone: {terms.hold}" if gpu.other_owner else ""
        self._log_problem(("owner", card.index), prefix, contested, "its clock is dvfsd's to set again")
        if (decision := gpu.decision) and decision.cause not in UNLOGGED_CAUSES and not gpu.other_owner:
            # The adaptive policy moves the clock all the time, so only a new cause gets a line. The fixed one
            # moves it only when the class of work changes, so each new reason does.
            state = terms.hold or (decision.reason if decision.cause == "fixed" else decision.cause)
            self._log_change(("clock", card.index), state, logging.INFO, prefix + decision.reason)

    def _review_energy(self, gpu: GpuSnapshot, prefix: str) -> None:
        """Log when the energy counter starts or stops disagreeing with the power reading.

        The ratio between the two drifts, so a new ratio does not count as a change.
        """
        key = ("energy", gpu.terms.card.index)
        if ratio := gpu.observation and gpu.observation.counter_ratio:
            self._log_change(key, "disagree", logging.WARNING, prefix + disagreement(ratio))
        else:
            self._log_problem(key, prefix, "", "its energy counter agrees with its power reading again")

    def _review_writes(self, gpu: GpuSnapshot, prefix: str) -> None:
        """Log a failed write. A missing permission fails on every card, but is logged for only one."""
        index = gpu.terms.card.index
        logged = (t.logged for (kind, other), t in self._topics.items() if kind == "write" and other != index)
        # A card's lever, the means of setting its clock, becomes NONE once the driver has refused it.
        refused = gpu.problem and gpu.terms.lever is Lever.NONE
        if not (refused and cause_of(gpu.problem) in map(cause_of, logged)):
            self._log_problem(("write", index), prefix, gpu.problem, "it takes its settings again")

    def _log_problem(self, key: _Key, prefix: str, problem: str, recovery: str) -> None:
        """Warn when a problem appears or changes, and log `recovery` when it has gone."""
        self._log_change(
            key, problem, logging.WARNING if problem else logging.INFO, prefix + (problem or recovery)
        )

    def _log_growth(self, key: _Key, total: float, template: str) -> None:
        """Warn whenever a sum that should stay at zero has grown."""
        figure = str(round(total) or "")
        self._log_change(key, figure, logging.WARNING, template.format(figure))

    def _log_change(self, key: _Key, state: str, level: int, line: str) -> None:
        topic = self._topics[key]
        topic.unlogged_changes += state != topic.seen
        topic.seen = state
        # The second test is the rate limit: the oldest of the topic's last `BURST` lines is too recent.
        if state == topic.logged or self._now_s - topic.logged_s[0] < BURST_S:
            return
        skipped = topic.unlogged_changes - 1
        log.log(level, "%s%s", line, f" (changes not logged: {skipped})" if skipped > 0 else "")
        topic.logged, topic.unlogged_changes = state, 0
        topic.logged_s.append(self._now_s)
