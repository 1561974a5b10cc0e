"""What every section of the benchmark is given."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TypeVar

from dvfsd.base.errors import InputError
from testbed.sweeps import HEADLINE, Program, Suite

T = TypeVar("T")

MEASURED = (
    "Simulated, on other people's measured curves. GPM and `utilization.memory` are synthesised from "
    "the sweeps' own counters, and noise is added."
)
RECORDED = (
    "Simulated. The counters and the power with no cap were recorded on a real H100. How each job answers a "
    "cap is a model."
)
MODELLED = "Simulated, on the simulator's own model. No measured curves lie behind these figures."


@dataclass(frozen=True)
class Study:
    suites: Sequence[Suite]
    budgets: Sequence[float]
    only: Sequence[str]  # Parts of programs' names. Empty: every program.
    per_job: bool
    seed: int
    pool: Executor
    results: dict[tuple, list] = field(default_factory=dict)  # Runs that several sections share.

    def map(self, case: Callable[..., T], arguments: Iterable[tuple]) -> list[T]:
        """Run the case on each set of arguments, followed by the seed."""
        futures = [self.pool.submit(case, *each, self.seed) for each in arguments]
        return [future.result() for future in futures]

    def wants(self, name: str) -> bool:
        return any(part.lower() in name.lower() for part in self.only or [""])

    def chosen(self, suite: Suite) -> list[Program]:
        return [program for program in suite.programs if self.wants(program.name)]

    @property
    def headline(self) -> Suite:
        if not self.suites or self.suites[0].name != HEADLINE:
            raise InputError(
                "This section needs the V100 sweeps hkbu-dcgm and hkbu-nvprof. Choose others with --sections."
            )
        return self.suites[0]

    def program(self, name: str) -> Program:
        for program in self.headline.programs:
            if program.name == name:
                return program
        raise InputError(f"This section needs the V100 sweep of {name}. Choose others with --sections.")
