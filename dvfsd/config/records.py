"""What a configuration and a profile say, in the form that the other packages use.

A profile gives a card's power and time against its SM clock, for each class of work. A budget is the slowdown
that the operator allows. An inference server has latency targets in its place.
"""

from collections.abc import Mapping
from enum import Enum
from pathlib import Path

from msgspec import Struct


class WorkClass(str, Enum):
    COMPUTE = "compute"
    MEMORY = "memory"
    COMMUNICATION = "communication"
    IDLE = "idle"
    UNKNOWN = "unknown"


class Mode(str, Enum):
    # Only `control` sets clocks. `observe` measures, and predicts what `control` would save.
    OBSERVE = "observe"
    CONTROL = "control"


class PolicyName(str, Enum):
    # `adaptive` finds a clock by measuring the work. `fixed` takes the profile's clock for the work's class.
    ADAPTIVE = "adaptive"
    FIXED = "fixed"

    def ignores_budget(self, *, latency_sensitive: bool) -> bool:
        return self is PolicyName.FIXED and not latency_sensitive


class SlowdownOf(str, Enum):
    """The time that a budget and a slowdown are shares of."""

    BUSY_TIME = "busy_time"  # The time in which the GPU has work.
    RUN_TIME = "run_time"  # The job's whole time, with its waits for the host.

    @property
    def words(self) -> str:
        return self.value.replace("_", " ")

    @property
    def other(self) -> "SlowdownOf":
        return SlowdownOf.RUN_TIME if self is SlowdownOf.BUSY_TIME else SlowdownOf.BUSY_TIME


class Latency(str, Enum):
    TIME_PER_TOKEN = "time_per_token"
    TIME_TO_FIRST_TOKEN = "time_to_first_token"

    @property
    def words(self) -> str:
        """To follow a time, as in "25ms per token"."""
        return self.value.removeprefix("time_").replace("_", " ")


class Percentile(Struct, frozen=True):
    """A target: at least this percentage of requests, or of tokens, take no longer than this."""

    latency: Latency
    percent: float
    seconds: float

    @property
    def allowed_share(self) -> float:
        return (100 - self.percent) / 100


class EngineNames(Struct, frozen=True):
    """What an inference engine calls its metrics, and its habits.

    Each figure has a list of series, such as `name{label="value"}`, of which the first on the page counts.
    """

    name: str
    prefixes: tuple[str, ...] = ("",)  # On the page, each name may have any one of these prefixes.
    # A latency is a histogram or a summary, or two counters written as "time / count".
    time_per_token: tuple[str, ...] = ()
    time_to_first_token: tuple[str, ...] = ()
    unit_s: float = 1.0
    tokens: tuple[str, ...] = ()  # A counter of generated tokens.
    waiting: tuple[str, ...] = ()  # These two are gauges of requests.
    running: tuple[str, ...] = ()
    # A counter of decode steps. It shows the pace of an engine that records latency only when a request ends.
    steps: tuple[str, ...] = ()
    repeating_labels: frozenset[str] = frozenset()  # Series that differ only in these repeat one figure.
    # Its gauges give a total, and also split it by these labels. Only the total counts.
    subtotal_labels: frozenset[str] = frozenset()
    times_steps: bool = False  # Its time per token counts steps, however many tokens each one yields.
    digits: int | None = None  # The significant digits that it prints, if it rounds.
    sleeps: bool = False  # It can unload its model when idle, and a scrape would keep it awake.
    patience_s: float = 5.0  # For how long it may work with no new latency before it gets full speed.
    caveat: str = ""  # This tells the operator in which cases it records no latency.
    prefill_latencies: frozenset[Latency] | None = None  # What its prefill workers measure, if that is known.
    described: bool = False  # These names are the operator's, and so may be mistyped.
    # This ends a sentence that advises the operator to add a bucket to a latency's histogram.
    how_to_add_an_edge: str = "in the engine's settings, if it allows"


class Server(Struct, frozen=True):
    """An inference server to scrape. Its GPUs are by default those of the job that listens on its port."""

    url: str
    targets_s: Mapping[Latency, float]  # Each is for the mean over a minute.
    key_file: Path | None = None
    job_id: str = ""  # The job that asked for it, whose GPUs are the server's.
    matched: bool = False  # The configuration names its GPUs.
    user: str = ""  # Who runs it, by name or number, if the configuration says.
    # The operator's description of the engine. If None, the engine is recognised from its metrics.
    engine: EngineNames | None = None
    percentiles: tuple[Percentile, ...] = ()
    name: str = ""  # What the metrics call it, since anyone may read those and the url is private.

    @property
    def strictest_s(self) -> dict[Latency, float]:
        """For each latency that has any target, the shortest of them."""
        targets = [*self.targets_s.items(), *((each.latency, each.seconds) for each in self.percentiles)]
        # The longest come first, so that shorter ones overwrite them.
        return dict(sorted(targets, key=lambda target: -target[1]))


class CurvePoint(Struct, frozen=True):
    sm_mhz: int
    relative_power: float  # Both are 1 at the curve's highest clock.
    relative_time: float


class Profile(Struct, frozen=True):
    """A profile as it applies to one card, with the configuration's clocks laid over it."""

    name: str
    fixed_clocks_mhz: Mapping[WorkClass, int]  # A class that is absent runs at full speed.
    min_clocks_mhz: Mapping[WorkClass, int]  # Every class has an entry.
    curves: Mapping[WorkClass, tuple[CurvePoint, ...]]  # Every class has one, by ascending clock.
