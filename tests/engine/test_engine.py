"""The engine on a simulated node, in simulated time."""

import pytest
from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.base.paths import runtime_dir
from dvfsd.config.records import Mode, PolicyName, SlowdownOf
from dvfsd.config.schema import Config, GpuOverride, JobRule, Jobs, Match, Schedule
from dvfsd.daemon.control.status import node_status
from dvfsd.engine.engine import Condition, Engine
from dvfsd.engine.holds import Hold
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.records import Lever, Setting
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.sampler.sampler import POLL_S
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import build_node
from dvfsd.sim.recorded import looped, recording
from testbed.harness import shipped_profiles

FIXED = Config(mode=Mode.CONTROL, policy=PolicyName.FIXED, timezone="UTC")


class Bench:
    """Three V100s: jobs 10 and 11 stream on the first two, and the third is empty."""

    def __init__(self, config):
        self.now_s = 0.0
        self.node = build_node("dgx2", lambda: self.now_s, empty=True)
        self.node.connect()
        gpus = [self.node.open(index) for index in range(3)]
        self.uuids = [gpu.card.uuid for gpu in gpus]
        self.engine = Engine(config, shipped_profiles())
        self._stepper = Stepper(self.engine, self.node.identify)
        for gpu in reversed(gpus):
            self._stepper.add(gpu, self.node.controls(gpu.card.index), Journal(runtime_dir()))
        for index in range(2):
            self.node.start([Step(KERNELS["stream"])], [index], Job(f"1{index}", JobKind.SLURM))

    def run(self, seconds):
        """Returns which cards end up capped."""
        for _ in range(round(seconds / POLL_S)):
            self.now_s += POLL_S
            self.decisions = self._stepper.step(Instant(self.now_s, self.now_s))
        return [self.decisions[uuid].setting.cap_mhz is not None for uuid in self.uuids]


@pytest.fixture
def bench():
    bench = Bench(FIXED)
    assert bench.run(10) == [True, True, False]
    return bench


def test_the_snapshot_lists_cards_by_index_with_the_energy_they_used(bench):
    gpus = bench.engine.snapshot().gpus
    assert [gpu.terms.card.uuid for gpu in gpus] == bench.uuids
    for index, gpu in enumerate(gpus):
        assert gpu.up
        assert gpu.totals.energy_j == pytest.approx(bench.node.truth(index).energy_j, rel=0.05)


def test_a_card_is_not_up_before_its_first_observation():
    assert not any(gpu.up for gpu in Bench(FIXED).engine.snapshot().gpus)


def test_an_override_observes_one_card():
    config = replace(FIXED, gpus=(GpuOverride(Match(index=1), mode=Mode.OBSERVE),))
    assert Bench(config).run(10) == [True, False, False]


def test_a_lever_that_the_card_lacks_is_not_swapped_for_another():
    bench = Bench(replace(FIXED, gpus=(GpuOverride(Match(index=0), lever=Lever.APPLICATION_CLOCKS),)))
    bench.engine.add(replace(bench.engine.cards[0], levers=(Lever.LOCKED_CLOCKS,)))
    assert bench.run(10) == [False, True, False]
    assert "lacks the configured lever" in bench.decisions[bench.uuids[0]].reason


@pytest.mark.parametrize(
    ("target", "capped"), [("gpu", [False, True]), ("job", [True, False]), ("node", [False, False])]
)
def test_a_hold_applies_in_the_next_cycle(bench, target, capped):
    holds = {"gpu": Hold(uuid=bench.uuids[0]), "job": Hold(job_id="11"), "node": Hold()}
    bench.engine.set_holds([holds[target]])
    assert bench.run(POLL_S)[:2] == capped
    bench.engine.set_holds([])
    assert bench.run(10) == [True, True, False]


@pytest.mark.parametrize(
    "condition",
    [
        Condition(down="it hangs"),
        Condition(other_owner="another program holds its clock"),
        Condition(refused=frozenset({Lever.LOCKED_CLOCKS})),
    ],
)
def test_a_card_in_trouble_is_released_and_its_neighbour_is_not(bench, condition):
    bench.engine.set_condition(bench.uuids[0], condition)
    decisions = bench.engine.cycle([], Instant(bench.now_s, bench.now_s))
    assert [bool(decisions[uuid].setting.cap_mhz) for uuid in bench.uuids] == [False, True, False]


def test_a_new_configuration_keeps_the_totals(bench):
    before_j = bench.engine.snapshot().gpus[0].totals.energy_j
    bench.engine.configure(Config(), shipped_profiles())
    assert bench.run(POLL_S) == [False, False, False]
    assert bench.engine.snapshot().gpus[0].totals.energy_j > before_j


def test_the_predicted_range_is_in_the_measure_that_a_reload_brings():
    bench = Bench(Config())
    bench.node.start(looped(recording("train_waiting_for_loader"), 60), [2], Job("12", JobKind.SLURM))
    bench.run(30)
    bench.engine.configure(Config(slowdown_of=SlowdownOf.RUN_TIME), shipped_profiles())
    bench.run(1)
    gpu = node_status(bench.engine.snapshot(), (), "", bench.now_s, simulated=False).gpus[2]
    predicted = gpu.predicted_saving_ratio
    assert (
        gpu.predicted_busy_time_saving_ratio
        < predicted.low
        < gpu.predicted_run_time_saving_ratio
        < predicted.high
    )


def test_a_schedule_follows_the_time_that_the_engine_is_given():
    window = Schedule("night", start="00:01", end="00:02", slowdown_budget=0.2, gpu_power_budget_watts=900)
    bench = Bench(replace(FIXED, schedules=(window,)))

    def after(seconds):
        bench.run(seconds)
        node = bench.engine.snapshot()
        return node.health.schedule, node.gpus[0].terms.slowdown_budget, len(node.power_budgets)

    assert [after(59), after(3), after(60)] == [("", 0.05, 0), ("night", 0.2, 1), ("", 0.05, 0)]


def test_a_window_gets_the_cause_of_the_setting_that_it_ran_under(bench):
    bench.engine.ledger.drain()
    cause = bench.decisions[bench.uuids[0]].cause
    bench.engine.set_holds([Hold()])
    bench.run(3 * POLL_S)
    entries = [entry for entry in bench.engine.ledger.drain() if entry.card.index == 0]
    booked = [(entry.cause, bool(entry.setting.cap_mhz), entry.totals.tuned_j > 0) for entry in entries]
    assert booked == [(cause, True, True), ("hold", False, False)]


def test_a_setting_that_nobody_chose_is_booked_as_pending(bench):
    bench.engine.ledger.drain()
    latest = bench.engine.snapshot().gpus[0].observation
    seen = replace(latest, start_s=latest.end_s, end_s=latest.end_s + POLL_S, setting=Setting(135))
    bench.engine.cycle([seen], Instant(seen.end_s, seen.end_s))
    assert [entry.cause for entry in bench.engine.ledger.drain()] == ["pending"]


def test_a_job_pays_for_a_gpu_that_it_leaves_empty_and_that_gpu_gets_no_cap(bench):
    bench.engine.registry.start(
        Announcement("12", bench.now_s, Allocation(uuids=(bench.uuids[2],))).request()
    )
    bench.engine.invalidate()
    before_j = bench.node.truth(2).energy_j
    assert bench.run(20) == [True, True, False]
    used_j = bench.node.truth(2).energy_j - before_j
    assert bench.engine.ledger.job("12").totals.energy_j == pytest.approx(used_j, rel=0.05)


def test_a_pilot_partition_is_tuned_and_the_other_keeps_the_forecast_that_observing_gives():
    def booked(config):
        bench = Bench(config)
        for job_id, partition in (("10", "pilot"), ("11", "main")):
            bench.engine.registry.start(Announcement(job_id, 0, partition=partition, account="bio").request())
        bench.run(10)
        return bench.engine.ledger, [bench.engine.ledger.totals(uuid) for uuid in bench.uuids[:2]]

    pilot = replace(FIXED, jobs=Jobs(opt_in=True, rules=(JobRule(partition="pilot", tune=True),)))
    ledger, (tuned, untuned) = booked(pilot)
    assert tuned.saved_j > 0 and tuned.tuned_j == pytest.approx(tuned.energy_j, rel=0.05)
    assert (untuned.capped_s, untuned.tuned_j, untuned.observed_j) == (0, 0, untuned.energy_j)
    for observing in (replace(pilot, mode=Mode.OBSERVE), replace(FIXED, mode=Mode.OBSERVE)):
        assert untuned.predicted_likely_j == pytest.approx(booked(observing)[1][1].predicted_likely_j)
    assert untuned.predicted_likely_j > 0
    labels = {entry.job.id: entry.job_labels for entry in ledger.drain() if entry.job}
    assert labels["11"] == {"account": "bio", "partition": "main"}


def test_a_card_has_the_configured_measure_unless_it_is_latency_sensitive():
    overrides = (
        GpuOverride(Match(index=1), latency_sensitive=True),
        GpuOverride(Match(index=2), slowdown_of=SlowdownOf.BUSY_TIME),
    )
    bench = Bench(replace(FIXED, slowdown_of=SlowdownOf.RUN_TIME, gpus=overrides))
    bench.run(10)
    found = [(gpu.terms.slowdown_of.value, gpu.totals.run_s > 9) for gpu in bench.engine.snapshot().gpus]
    assert found == [("run_time", True), ("busy_time", False), ("busy_time", False)]
