"""The policy of the first release, taken from git and run on today's simulator."""

import importlib
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import ModuleType

from msgspec import convert, to_builtins

from dvfsd.errors import InputError
from dvfsd.records import Totals
from dvfsd.sim.specs import H100
from dvfsd.sim.world import World
from testbed.harness import POLL_JITTER_S, CardOutcome, Outcome
from testbed.scenarios.recorded import Played, scored
from testbed.scenarios.steady import Score
from testbed.sweeps import with_gpm

COMMIT = "46c93b9"
PACKAGE = "released_dvfsd"  # So that it can be imported beside today's.


def unpack(folder: Path) -> None:
    command = ["git", "archive", COMMIT, "dvfsd", "profiles"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if archive.returncode:
        raise InputError(f"The released policy needs a clone that has {COMMIT}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for source in (folder / "dvfsd").rename(folder / PACKAGE).rglob("*.py"):
        source.write_text(re.sub(r"(?m)^(\s*from )dvfsd\b", rf"\1{PACKAGE}", source.read_text()))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}.{name}")


def run_released(folder: Path, job: Played, gpm: bool, budget: float) -> Score:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    records, sampling = _module("records"), _module("sampler.sampler")
    random, now_s, ends = Random(f"{job.seed} {job.name}"), -3.0, []
    world = World(lambda: now_s, random.getrandbits(64))
    node = world.add_node([with_gpm(H100, gpm)])
    simulated, wall_s = node.cards[0], random.uniform(1.7e9, 1.9e9)
    card = convert(to_builtins(simulated.card), records.Card)
    before = simulated.truth(now_s)

    def start() -> None:
        nonlocal before
        before = simulated.truth(world.now_s)
        world.start(
            job.steps(), node.cards, then=lambda: ends.append((world.now_s, simulated.truth(world.now_s)))
        )

    world.after(-now_s, start)
    with TemporaryDirectory() as empty:
        config = _module("config.schema").Config(
            mode=records.Mode.CONTROL, slowdown_budget=budget, state_dir=Path(empty), profile_dir=Path(empty)
        )
        engine = _module("daemon.engine").Engine(config, _module("config.profiles").load_profiles(config))
        engine.add(card)
        journal = _module("actuator.journal").Journal(Path(empty))
        actuator = _module("actuator.actuator").Actuator(card, node.controls(0), journal, card.levers[0])
        sampler = sampling.Sampler(node.open(0), lambda pid: records.Job(str(pid), records.JobKind.PROCESS))
        due_s, caps = now_s, [(now_s, None)]
        while not ends:
            due_s += sampling.POLL_S
            now_s = due_s + random.uniform(0, POLL_JITTER_S)
            seen = sampler.poll(now_s, actuator.setting)
            actuator.apply(engine.cycle([seen], records.Instant(now_s, wall_s + now_s))[card.uuid].setting)
            if actuator.setting.cap_mhz != caps[-1][1]:
                caps.append((now_s, actuator.setting.cap_mhz))
        actuator.close()
    ((time_s, after),) = ends
    used = after.energy_j - before.energy_j, after.busy_s - before.busy_s
    reported = convert(to_builtins(engine.ledger.totals(card.uuid)), Totals)
    return scored(job, Outcome(time_s, (CardOutcome(*used, reported, tuple(caps)),)), budget)
