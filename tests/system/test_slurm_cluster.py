"""dvfsd under a real slurmctld and slurmd, with a daemon and stand-in GPUs for each of two nodes."""

import json
import signal
from contextlib import ExitStack

import pytest

from testbed.daemon import running_daemon, wait_until
from testbed.standin import Standin
from tests.support.slurm import NODES, running_cluster

CONFIG = """\
mode: control
policy: fixed
fixed_clocks_mhz: {memory: 1005}
jobs:
  max_slowdown_budget: 20%
  rules:
    - {partition: urgent, slowdown_budget: 1%}
    - {account: physics, slowdown_budget: 15%}
"""
# The cluster's gres.conf leaves out /dev/nvidia0. So GRES 0 is /dev/nvidia1, which is NVML's index 2.
MINOR_BY_INDEX = (2, 3, 1, 0)
INDEX_BY_GRES = (2, 0, 1)


class Node:
    def __init__(self, folder, standin, stack):
        self.folder, self.standin, self._stack = folder, standin, stack
        self.records_file = folder / "state/jobs.jsonl"
        for minor in MINOR_BY_INDEX:
            standin.add("v100", work="empty", minor=minor)

    def start(self, config=CONFIG):
        self.daemon = self._stack.enter_context(running_daemon(self.folder, config, env=self.standin.env))
        self.daemon.wait_until(
            lambda: sum(gpu.up for gpu in self.daemon.status().gpus) == len(MINOR_BY_INDEX)
        )

    def work(self, pids, gres=0):
        gpu = self.standin.gpus[INDEX_BY_GRES[gres]]
        gpu.run("memory", pids=pids)
        return gpu

    def wait_for_cap(self, gpu):
        self.daemon.wait_until(lambda: gpu.lock_mhz)

    def wait_for_reason(self, gpu, words):
        self.daemon.wait_until(lambda: words in self.daemon.status().gpus[gpu.index].reason)

    def wait_for_budgets(self, *by_gres):
        def budgets():
            name = "dvfsd_gpu_slowdown_budget_ratio"
            return tuple(self.daemon.metric(name, gpu=str(index)) for index in INDEX_BY_GRES)

        self.daemon.wait_until(lambda: budgets() == by_gres)

    def records(self, *job_ids):
        def found():
            lines = self.records_file.read_text().splitlines() if self.records_file.exists() else []
            return [record for record in map(json.loads, lines) if record["job_id"] in job_ids]

        self.daemon.wait_until(lambda: len(found()) >= len(job_ids))
        return found()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def nodes(cluster, tmp_path, standin_library):
    with ExitStack() as stack:
        yield [Node(cluster.folder / n, Standin.create(tmp_path / n, standin_library), stack) for n in NODES]
        cluster.cancel_all()
        # An epilog's command may outlive it. Each takes its job's file away as it begins.
        wait_until(lambda: not list(cluster.folder.glob("*/run/jobs/*.json")))


def test_budgets_from_comments_and_rules_reach_the_right_cards(cluster, nodes):
    node = nodes[0]
    node.start()
    cluster.submit("--comment=nightly run, dvfsd:10%", "--partition=urgent")
    node.wait_for_budgets(0.1, 0.05, 0.05)
    cluster.submit("--partition=urgent")
    malformed, _ = cluster.submit("--comment=dvfsd:fast", "--account=physics")
    node.wait_for_budgets(0.1, 0.01, 0.15)
    node.daemon.wait_for_log(f'job {malformed}: the comment "dvfsd:fast" is not')


def test_opting_out_survives_a_restart_and_the_time_limit_means_full_speed(cluster, nodes):
    node = nodes[0]
    node.start()
    jobs = [cluster.submit(option) for option in ("--comment=dvfsd:off", "--time=2", "--time=60")]
    opted_out, hurried, tuned = (node.standin.gpus[index] for index in INDEX_BY_GRES)
    for restart in (False, True):
        if restart:
            assert node.daemon.stop() == 0
            node.start()
        node.wait_for_reason(opted_out, f"job {jobs[0][0]} opted out")
        node.wait_for_reason(hurried, f"job {jobs[1][0]} is near its time limit")
        for gres, (_, pids) in enumerate(jobs):
            node.work(pids, gres)
        node.wait_for_cap(tuned)
    assert opted_out.writes() == hurried.writes() == []
    cluster.cancel_all()
    assert [record["partial"] for record in node.records(*dict(jobs))] == [True] * 3


def test_opt_in_counts_even_for_a_job_that_began_while_the_daemon_was_down(cluster, nodes):
    node = nodes[0]
    jobs = [cluster.submit(comment) for comment in ("--comment=dvfsd:on", "--comment=nothing")]
    willing, silent = (node.work(pids, gres) for gres, (_, pids) in enumerate(jobs))
    wait_until(lambda: all((node.folder / f"run/jobs/{job_id}.json").exists() for job_id, _ in jobs))
    node.start(CONFIG + "  opt_in: true\n")
    node.wait_for_cap(willing)
    node.wait_for_reason(silent, "has not opted in")
    assert silent.writes() == []


def test_the_epilog_releases_the_cards_and_its_records_sum_across_nodes(cluster, nodes):
    def energy_j(node):
        return node.daemon.status().gpus[INDEX_BY_GRES[0]].energy_joules

    for node in nodes:
        node.start()
    job_id, pids = cluster.submit(nodes=2)
    before_j = sum(map(energy_j, nodes))
    gpus = [node.work(pids) for node in nodes]
    for node, gpu in zip(nodes, gpus, strict=True):
        node.wait_for_cap(gpu)
        node.daemon.wait_until(lambda node=node: node.daemon.status().gpus[gpus[0].index].delay_seconds)
    during_j = sum(map(energy_j, nodes)) - before_j

    cluster.cancel_all()  # The stand-ins still look busy, so only the epilog can have released them.
    (first,), (second,) = (node.records(job_id) for node in nodes)
    assert [gpu.lock_mhz for gpu in gpus] == [None, None]
    for record, name, gpu in zip((first, second), NODES, gpus, strict=True):
        expected = {"job_id": job_id, "node": name, "node_count": 2, "gpus": [gpu.uuid], "partial": False}
        assert expected.items() <= record.items()
        assert record["energy_saved_joules"] == record["baseline_energy_joules"] - record["energy_joules"] > 0
        assert 0 < record["delay_seconds"] < record["busy_seconds"]
    assert during_j <= first["energy_joules"] + second["energy_joules"] <= sum(map(energy_j, nodes))


def test_jobs_run_and_no_node_drains_with_a_frozen_or_absent_daemon(cluster, nodes):
    nodes[0].start()
    nodes[0].daemon.process.send_signal(signal.SIGSTOP)
    done = cluster.run("srun", "--nodes=2", "--gres=gpu:1", "echo", "ran")
    assert (done.returncode, done.stdout) == (0, "ran\nran\n")
    cluster.wait_until_idle()
