"""The energy in the history, plus what was reported as lost or pruned, is the energy in the metrics.

And what a run of a job used stays its own, whoever has its number next and however often the daemon restarts.
On a GPU that it shares, that is its part of the work, which the driver tells a few windows later.
"""

import math
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing

import pytest
from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.config.schema import Config
from dvfsd.engine.snapshot import GpuSnapshot, Health, Snapshot
from dvfsd.exporter.catalogue import GPU_METRICS, NODE_METRICS
from dvfsd.gpu.records import Setting
from dvfsd.jobs.records import Job, JobKind, Run
from dvfsd.ledger import entries, store
from dvfsd.ledger.formats import SUM_TABLES
from dvfsd.ledger.history import History
from dvfsd.ledger.ledger import Ledger
from dvfsd.ledger.records import HistoryLosses
from dvfsd.report.groupings import By
from dvfsd.report.node import Question, open_report
from dvfsd.sampler.records import Gap
from tests.support.ledger import CAPPED, UNCAPPED, terms, window

GPUS = 3
SEEDS = 25
STEPS = 60
NUMBERS = 40
ACCOUNTS = ["physics", "biology", "law"]
CLOCK_STEPS_S = [3600, -3600, store.DAY_S, 2 * store.DAY_S, 730 * store.DAY_S, -730 * store.DAY_S]
EVERYDAY = {"work": 8, "flush": 5, "step_the_clock": 3, "reuse_numbers": 2, "restart": 0.5}  # How often.


class Disk:
    """Real files, and writes that fail before the first entry or after the last but before the commit."""

    def __init__(self, monkeypatch):
        self.fault = None
        connect, add = sqlite3.connect, store.add

        def connect_without_syncing(path):
            if self.fault == "unmounted":
                raise OSError(5, "Input/output error")
            connection = connect(path)
            connection.execute("PRAGMA synchronous = OFF")
            return connection

        def add_until_full(connection, batch):
            add(connection, FullAtTheEnd(batch) if self.fault == "full" else batch)

        monkeypatch.setattr(sqlite3, "connect", connect_without_syncing)
        monkeypatch.setattr(store, "add", add_until_full)


class FullAtTheEnd(list):
    passes = 0

    def __iter__(self):
        yield from super().__iter__()
        self.passes += 1
        if self.passes == 2:  # The first pass only lists the cards.
            raise sqlite3.OperationalError("database or disk is full")


class Node:
    """A ledger and a history, driven as the daemon drives them. The writer's thread runs as it will."""

    def __init__(self, folder, seed, monkeypatch):
        self.random = random.Random(seed)
        self.wall_s, self.now_s = 1.8e9, 0.0
        monkeypatch.setattr(time, "time", lambda: self.wall_s)
        self.disk = Disk(monkeypatch)
        self.paths = [folder / str(number) / "history.sqlite" for number in range(3)]
        self.ledger, self.history = Ledger(), History(self.paths[0], 400)
        self.host_w, self.days = 0.0, 400
        self.path = self.paths[0]
        self.runs = {str(number): Run("alpha", self.wall_s) for number in range(NUMBERS)}
        self.accounts = dict.fromkeys(self.runs, ACCOUNTS[0])
        self.used_j = Counter()  # By job id, start and account.
        self.use = [self.draw_use() for _ in range(GPUS)]  # What each GPU's next reading will say.
        self.last_use = [{} for _ in range(GPUS)]
        self.unsplit = [[] for _ in range(GPUS)]  # The energy and the runs of windows that await a reading.
        self.stopped = []  # For each daemon, its ledger, its history, and what its stop reported as lost.

    def draw_use(self):
        working = self.random.sample(range(NUMBERS), self.random.choice([0, 5, NUMBERS]))
        return {str(number): self.random.randint(1, 100) for number in working}

    def split(self, energy_j, runs, use):
        whole = sum(use.get(run[0], 0) for run in runs)
        for run in runs:
            self.used_j[run] += energy_j * (use.get(run[0], 0) / whole if whole else 1 / len(runs))

    def settle(self, gpus=range(GPUS)):
        for gpu in gpus:
            while self.unsplit[gpu]:
                self.split(*self.unsplit[gpu].pop(), self.last_use[gpu])

    def work(self):
        choose = self.random.choice
        gap = choose([None, None, Gap(40, self.random.uniform(0, 9000))])
        self.now_s += gap.seconds if gap else 0
        for gpu in range(GPUS):
            booking = choose([UNCAPPED, CAPPED.under(setting=Setting(choose([900, 1005, 1200])))])
            seen = window(
                gpu,
                self.now_s,
                jobs=choose([None, map(str, self.random.sample(range(NUMBERS), choose([0, 1, 3, 12])))]),
                work_class=choose(list(WorkClass)),
                setting=booking.in_force.setting,
                energy_j=self.random.uniform(50, 700),
                gap=gap,
                awaits_use=gpu > 0,  # The first GPU's driver cannot say who worked.
            )
            if reads_use := gpu > 0 and choose([True, False, False]):
                use = {Job(job_id, JobKind.SLURM): pct for job_id, pct in self.use[gpu].items()}
                seen = replace(seen, use_by_job=use)
            labels = {job_id: {"account": account} for job_id, account in self.accounts.items()}
            on = terms(gpu, host_w=self.host_w, job_labels=labels, job_runs=self.runs.copy())
            self.ledger.add(seen, *booking, on, self.wall_s)
            runs = [
                (job.id, self.runs[job.id].start_wall_s, self.accounts[job.id]) for job in seen.jobs or ()
            ]
            self.unsplit[gpu].append((seen.energy_j, runs))
            if reads_use:
                self.last_use[gpu], self.use[gpu] = self.use[gpu], self.draw_use()
                self.settle([gpu])
        self.now_s += 1

    def flush(self):
        self.settle()
        self.history.submit(self.ledger.drain())
        time.sleep(self.random.choice([0, 0.01]))

    def step_the_clock(self):
        self.wall_s += self.random.choice(CLOCK_STEPS_S)

    def reload(self):
        self.host_w = self.random.choice([0.0, 150.0])
        self.path, self.days = self.random.choice(self.paths), self.random.choice([1, 400])
        self.history.follow(self.path, self.days)

    def reuse_numbers(self):
        self.now_s += 1
        self.settle()
        for job_id in self.random.sample(list(self.runs), NUMBERS // 2):
            self.runs[job_id] = Run("alpha", self.wall_s + self.now_s)
            self.accounts[job_id] = self.random.choice(ACCOUNTS)
            self.ledger.forget_job(job_id)

    def stop(self):
        self.flush()
        self.stopped.append((self.ledger, self.history, self.history.close(timeout_s=60)))

    def restart(self):
        self.stop()
        self.ledger, self.history = Ledger(), History(self.path, self.days)
        self.last_use = [{} for _ in range(GPUS)]

    def prune(self):
        self.history.prune()

    def change_the_disk(self):
        self.disk.fault = self.random.choice([None, None, "full", "unmounted"])

    def run(self, **weights):
        for action in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            getattr(self, action)()
        self.work()


def served(metrics, name, subject):
    (metric,) = (each for each in metrics if each.name == name)
    return metric.read(subject)


def stored_j(paths, table):
    sums_j = []
    for path in filter(lambda path: path.exists() and path.stat().st_size, paths):
        with closing(sqlite3.connect(path)) as connection:
            sums_j += connection.execute(f"SELECT total(energy_j) FROM {table}").fetchone()
    return math.fsum(sums_j)


def test_no_energy_goes_missing_in_silence(tmp_path):
    outcomes = []
    for seed in range(SEEDS):
        with pytest.MonkeyPatch.context() as monkeypatch:
            node = Node(tmp_path / str(seed), seed, monkeypatch)
            monkeypatch.setattr(entries, "MAX_WITH_CAPS", 15)
            monkeypatch.setattr(entries, "MAX_WITH_JOBS", 30)
            monkeypatch.setattr(entries, "MAX_ENTRIES", 70)
            node.run(**EVERYDAY, reload=1, prune=1, change_the_disk=1)
            node.stop()
        ledgers, histories, at_stops_j = zip(*node.stopped, strict=True)
        at_stop_j, losses = (
            sum(at_stops_j),
            sum((each.losses for each in ledgers + histories), HistoryLosses()),
        )
        gpus = [
            GpuSnapshot(terms(gpu), True, totals=ledger.totals(f"GPU-{gpu}"))
            for ledger in ledgers
            for gpu in range(GPUS)
        ]
        used_j = sum(served(GPU_METRICS, "dvfsd_gpu_energy_joules_total", gpu) or 0 for gpu in gpus)
        snapshot = Snapshot(0, health=Health(history_losses=losses))
        lost_j, pruned_j, merged = (
            served(NODE_METRICS, f"dvfsd_history_{name}_total", snapshot)
            for name in ("lost_joules", "pruned_joules", "merged_entries")
        )
        for table in set(SUM_TABLES) - {"jobs"}:  # A job's own row keeps its whole life, pruned or not.
            assert stored_j(node.paths, table) + lost_j + pruned_j + at_stop_j == pytest.approx(used_j), seed
        outcomes.append((lost_j, pruned_j, at_stop_j, merged))
    assert all(map(any, zip(*outcomes, strict=True))), "the runs must meet every kind of loss"


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_each_run_and_account_keeps_just_what_it_used(tmp_path, monkeypatch, seed):
    node = Node(tmp_path, seed, monkeypatch)
    node.run(**EVERYDAY | {"restart": 2})
    node.flush()
    for job_id, run in node.runs.items():  # As an epilog asks, for the job's record.
        stored = node.history.job(Job(job_id, JobKind.SLURM), run, timeout_s=60)
        used_j = node.used_j[job_id, run.start_wall_s, node.accounts[job_id]]
        assert (stored.totals.energy_j if stored else 0) == pytest.approx(used_j)
    node.stop()

    monkeypatch.undo()
    with open_report(node.path, Config(), Question(groupings=(By.JOB, By.ACCOUNT))) as report:
        runs = [job for job in report.tables[By.JOB] if job.key]
        by_account = {row.key: row.energy_joules or 0.0 for row in report.tables[By.ACCOUNT] if row.key}
    by_run = {(job.key.partition("@")[0], job.start_time): job.energy_joules or 0.0 for job in runs}
    assert by_run == pytest.approx({run[:2]: used_j for run, used_j in node.used_j.items()})
    assert len({job.key for job in runs}) == len(node.used_j)
    for account in ACCOUNTS:
        used_j = sum(each_j for run, each_j in node.used_j.items() if run[2] == account)
        assert by_account.get(account, 0) == pytest.approx(used_j)
