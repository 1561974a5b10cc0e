"""A month of short jobs on a simulated 8-GPU node, through the real sampler, engine and actuator.

Polling a month every 200 ms would take hours. So a job is polled at that rate for its first second and
then once at its end. Each day's first jobs are polled for a minute, so that the policy tunes them.
"""

import math

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import build_node

DAYS, DAY_S = 30, 86400
START_WALL_S = 1.8e9
QUICK_POLLS, TUNED_POLLS = 5, 300
SCRAPED_EVERY = 20  # Rounds.
LOST_EPILOG_EVERY = 10  # Jobs. Every second job is Slurm's, and a fifth of those never report their end.
WORK = ("tensor", "stream", "training")


class Month:
    def __init__(self, jobs, folder):
        self.jobs = self.polls = self.capped_polls = 0
        self._now_s = 0.0
        self._node = node = build_node("h100", lambda: self._now_s, empty=True)
        config = Config(mode=Mode.CONTROL, state_dir=folder, profile_dir=folder)
        self._engine = Engine(config, load_profiles(config))
        self._stepper = Stepper(self._engine, node.identify)
        for index in range(node.connect()):
            self._stepper.add(node.open(index), node.controls(index), Journal(folder))
        self._rounds = math.ceil(jobs / DAYS / len(node.cards))

    def live_day(self):
        """Run a day's rounds, each a new job on every GPU, and yield a snapshot now and then."""
        round_s = DAY_S / self._rounds
        for number in range(self._rounds):
            end_s = self._now_s + round_s
            started = [self._start_job(card) for card in self._engine.cards]
            for _ in range(QUICK_POLLS if number else TUNED_POLLS):
                self._cycle(self._now_s + POLL_S)
            self._cycle(end_s)
            if number % SCRAPED_EVERY == 0:
                yield self._engine.snapshot()
            for run, epilog_id in started:
                self._node.stop(run)
                if epilog_id:
                    self._engine.registry.end(epilog_id, self._now())
            self._engine.ledger.drain()  # As for the history.

    def _now(self):
        return Instant(self._now_s, START_WALL_S + self._now_s)

    def _start_job(self, card):
        self.jobs += 1
        steps = [Step(KERNELS[WORK[self.jobs % len(WORK)]])]
        if self.jobs % 2:
            return self._node.start(steps, [card.index]), None
        job = Job(str(self.jobs), JobKind.SLURM)
        self._engine.registry.start(
            Announcement(job.id, self._now().wall_s, Allocation((card.uuid,))).request()
        )
        self._engine.invalidate()
        return self._node.start(steps, [card.index], job), job.id if self.jobs % LOST_EPILOG_EVERY else None

    def _cycle(self, now_s):
        self._now_s = now_s
        observations = self._stepper.poll(now_s)
        self._stepper.act_on(observations, self._now())
        self.polls += len(observations)
        self.capped_polls += sum(observation.setting != FULL_SPEED for observation in observations)
