"""A simulated node whose clock a test moves by hand."""

from dvfsd.gpu.records import Counter, Sample
from dvfsd.sim.specs import CardSpec
from dvfsd.sim.world import World


class Bench:
    def __init__(self, *specs: CardSpec, seed: int = 0) -> None:
        self.now_s = 1000.0
        self.node = World(lambda: self.now_s, seed).add_node(specs)

    def read(self, after_s: float = 0.0, index: int = 0) -> Sample:
        self.now_s += after_s
        return self.node.open(index).read(set(Counter))

    def cap(self, cap_mhz: int, index: int = 0) -> None:
        """Lock the clock, and wait until that has taken effect."""
        self.node.controls(index).lock_clocks(0, cap_mhz)
        self.now_s += 1
