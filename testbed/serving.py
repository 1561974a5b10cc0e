"""A simulated inference server under dvfsd's own parser, sampler, engine and actuator, in simulated time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from random import Random

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.records import Server
from dvfsd.config.schema import Config
from dvfsd.daemon.timing import next_tick_s
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.jobs.records import Job
from dvfsd.policy.records import Decision
from dvfsd.sampler.sampler import POLL_S
from dvfsd.servers.reader import LEAD_S, SCRAPE_S, Reader, Source
from dvfsd.sim.batching import Request, Witness
from dvfsd.sim.server import ServedModel, SimServer, SimSource
from dvfsd.sim.specs import H100, CardSpec
from dvfsd.sim.world import World
from testbed.harness import shipped_profiles

DEFAULT_MODEL = ServedModel()


class ServedNode:
    def __init__(
        self, config: Config, runtime_dir: Path, specs: Sequence[CardSpec] = (H100,), seed: str = ""
    ) -> None:
        random = Random(seed)
        self.now_s = 0.0
        self.world = World(lambda: self.now_s, random.getrandbits(64))
        self.node = self.world.add_node(specs)
        self.engine = Engine(config, shipped_profiles())
        self.decisions: list[Decision] = []  # The latest, by GPU.
        self.changes = 0  # Of any cap.
        self.open_source: Callable[[Server], Source] = partial(SimSource, self.world)
        self._wall_s = random.uniform(1.7e9, 1.9e9)
        self._scrape_due_s = SCRAPE_S - LEAD_S
        self._readers: dict[str, Reader] = {}
        self._stepper = Stepper(self.engine, self.node.identify)
        for index in range(len(specs)):
            self._stepper.add(self.node.open(index), self.node.controls(index), Journal(runtime_dir))

    @property
    def caps_mhz(self) -> list[int | None]:
        return [decision.setting.cap_mhz for decision in self.decisions]

    def serve(
        self,
        requests: Iterable[Request],
        indices: Sequence[int] = (0,),
        model: ServedModel = DEFAULT_MODEL,
        witness: Witness | None = None,
        job: Job | None = None,
    ) -> SimServer:
        cards = [self.node.cards[index] for index in indices]
        with self.world.present():
            return self.world.launch(
                lambda own: SimServer(self.world, own, cards, model, requests, witness), job
            )

    def run(self, seconds: float) -> None:
        """A scrape reaches the engine with the next poll, as in the daemon."""
        end_s = self.now_s + seconds
        while self.now_s < end_s - POLL_S / 2:
            poll_s, readings = next_tick_s(self.now_s + POLL_S / 4, self.engine.poll_s), []
            if self._scrape_due_s < poll_s:
                self.now_s = max(self.now_s, self._scrape_due_s)
                self._scrape_due_s += SCRAPE_S
                demands = self.engine.server_demands
                readings = [each.read(self.now_s, demands[url]) for url, each in self._following().items()]
            self.now_s = poll_s
            decisions = self._stepper.step(Instant(poll_s, self._wall_s + poll_s), readings)
            before, self.decisions = self.caps_mhz, [decisions[card.card.uuid] for card in self.node.cards]
            self.changes += self.caps_mhz != before

    def _following(self) -> dict[str, Reader]:
        self._readers = {
            server.url: self._readers.get(server.url) or Reader(server, self.open_source(server))
            for server in self.engine.servers
        }
        return self._readers
