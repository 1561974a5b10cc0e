"""Who pays for a shared GPU, and when a desktop's card is tuned. All of it runs in simulated time."""

from itertools import pairwise

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.base.paths import runtime_dir
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode, PolicyName
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.nvml import processes
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.nvml.errors import Code
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation, Request
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sampler.sharing import PERIOD_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import H100
from testbed.outsiders import add_idle_process
from tests.support.sim import Bench

A, B, BROWSER, XORG, MPS, A_HELPER = 101, 102, 103, 104, 105, 201
DESKTOP = {BROWSER: 300, XORG: 400}  # In MiB.


def job_of(pid):
    return Job(str(pid % 100), JobKind.SLURM) if pid != BROWSER else Job("browser", JobKind.PROCESS)


class Node:
    def __init__(self, driver, identify=job_of, now_s=0.0):
        config = Config(mode=Mode.CONTROL, policy=PolicyName.FIXED)
        self.engine, self.now_s = Engine(config, load_profiles(config)), now_s
        self.stepper = Stepper(self.engine, identify)
        driver.connect()
        journal = Journal(runtime_dir())
        self.stepper.add(driver.open(0), driver.controls(0), journal)

    def run(self, seconds):
        """Returns the cause of the last decision."""
        for _ in range(round(seconds / POLL_S)):
            self.now_s += POLL_S
            (decision,) = self.stepper.step(Instant(self.now_s, self.now_s)).values()
        return decision.cause

    def shares(self):
        """Of the card's energy, by job."""
        self.engine.ledger.settle()
        (gpu,), jobs = self.engine.snapshot().gpus, self.engine.snapshot().jobs
        return {job.job.id: job.totals.energy_j / gpu.totals.energy_j for job in jobs}


@pytest.fixture
def gpu(standin, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROC", tmp_path)
    for pid, name in {XORG: "Xorg", MPS: processes.MPS_SERVER}.items():
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/comm").write_text(f"{name}\n")
    # An energy counter would follow real time, and this card has none.
    return standin.add("gtx1080ti")


@pytest.mark.parametrize(
    ("use_pct", "shares"), [({A: 100}, (1, 0)), ({A: 30, A_HELPER: 30, B: 20}, (0.75, 0.25))]
)
def test_the_work_pays(gpu, use_pct, shares):
    gpu.run("memory", [A, A_HELPER, B], use_pct=use_pct)
    node = Node(NvmlDriver())
    node.run(21)
    assert node.shares() == pytest.approx(dict(zip("12", shares, strict=True)))


def test_jobs_that_take_turns_pay_for_their_own_turns_and_no_counter_falls(gpu):
    gpu.run("memory", [A, B], use_pct={A: 100})
    node, seen_j = Node(NvmlDriver()), []
    for pid in [A, A, B] * 4:
        gpu.run("memory", [A, B], use_pct={pid: 100})
        readings = gpu.use_readings
        while gpu.use_readings == readings:
            node.run(POLL_S)
            seen_j += [job.totals.energy_j for job in node.engine.snapshot().jobs if job.job.id == "2"]
    assert node.shares() == pytest.approx({"1": 2 / 3, "2": 1 / 3}, abs=0.01)
    assert all(earlier <= later for earlier, later in pairwise(seen_j))


def test_a_process_that_is_known_by_its_allocation_brings_its_work_to_that_job(gpu):
    gpu.run("memory", [BROWSER, B], use_pct={BROWSER: 100})
    node = Node(NvmlDriver())
    node.engine.registry.start(Request(Job("9", JobKind.SLURM), gpus=Allocation(uuids=(gpu.uuid,))))
    node.run(10)
    assert node.shares() == pytest.approx({"9": 1, "2": 0})


@pytest.mark.parametrize("why", ["not supported", "refused", "no samples", "MPS", "idle"])
def test_where_the_driver_credits_nobody_the_parts_are_equal(gpu, why):
    pids, clients = ([MPS], [A, B]) if why == "MPS" else ([A, B], [])
    use_pct = {0 if why == "no samples" else A: 100}
    gpu.run("idle" if why == "idle" else "memory", pids, mps_clients=clients, use_pct=use_pct)
    if code := {"not supported": Code.NOT_SUPPORTED, "refused": Code.NO_PERMISSION}.get(why):
        gpu.fail(code, "ProcessUtilization")
    node = Node(NvmlDriver())
    node.run(10)
    assert node.shares() == pytest.approx({"1": 0.5, "2": 0.5})


@pytest.mark.parametrize(
    ("work", "pids", "graphics_mib", "asked"),
    [
        ("memory", [A, A_HELPER], {XORG: 400}, False),
        ("memory", [], DESKTOP, False),
        ("idle", [A, B], DESKTOP, False),
        ("memory", [A, B], {}, True),
        ("memory", [A], DESKTOP, True),
    ],
)
def test_the_driver_is_asked_only_when_it_can_matter(gpu, work, pids, graphics_mib, asked):
    gpu.run(work, pids, graphics_mib=graphics_mib, use_pct={A: 1, BROWSER: 1})
    node, before = Node(NvmlDriver()), gpu.use_readings
    node.run(60)
    assert 0 < gpu.use_readings <= before + 60 / PERIOD_S
    assert (gpu.use_readings > before) == asked


@pytest.mark.parametrize("pids", [[A], [A, BROWSER]], ids=["graphics", "both kinds of context"])
def test_a_desktops_card_is_tuned_unless_graphics_really_works_it(gpu, pids):
    def cause_after(seconds, use_pct):
        gpu.run("memory", pids, graphics_mib=DESKTOP, use_pct=use_pct)
        return node.run(seconds)

    node = Node(NvmlDriver())
    assert cause_after(30, {A: 97, BROWSER: 1, XORG: 2}) == "fixed"
    assert cause_after(PERIOD_S, {A: 80, BROWSER: 20}) == "fixed"
    assert cause_after(5, {A: 50, BROWSER: 50}) == "graphics"
    assert cause_after(25, {A: 100}) == "fixed"
    gpu.fail(Code.NO_PERMISSION, "ProcessUtilization")
    assert node.run(3) == "graphics"


def test_a_game_beside_an_idle_job_pays_for_itself(gpu):
    gpu.run("memory", [A], graphics_mib=DESKTOP, use_pct={BROWSER: 100})
    node = Node(NvmlDriver())
    node.run(100)
    assert node.shares()["browser"] > 0.95


def test_on_a_simulated_card_an_idle_notebook_pays_nothing_for_a_jobs_work():
    bench = Bench(H100)
    add_idle_process(bench.node, 0, Job("notebook", JobKind.PROCESS))
    bench.node.start([Step(KERNELS["stream"], 30)], job=Job("7", JobKind.SLURM))
    node = Node(bench.node, bench.node.identify, bench.now_s)
    while bench.node.world.runs():
        bench.now_s += POLL_S
        node.run(POLL_S)
    assert node.shares()["7"] > 0.99
