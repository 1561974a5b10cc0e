"""What is read from an inference server, and what its reader is told.

A scrape fetches the server's page of Prometheus metrics. A target is a limit on a latency's mean or on a
percentile of it. An edge is the upper bound of a histogram's bucket. The listener is the job whose process
listens on the server's port.
"""

from collections.abc import Mapping

from msgspec import Struct

from dvfsd.config.records import (
    Latency,
    Percentile,
)
from dvfsd.jobs.records import Job


class Demand(Struct, frozen=True):
    """What a server's reader needs to know of its GPUs."""

    urgent: bool = False  # The server's readings set their clocks, so it is scraped more often.
    busy: bool = False  # They have work that no other server accounts for.
    idle: bool = False  # They have had no work at all for a while.
    pids: frozenset[int] = frozenset()  # The pids of the processes on all of the node's GPUs.


class Timing(Struct, frozen=True):
    """A latency, summed over so many tokens or requests."""

    seconds: float = 0.0
    count: float = 0.0

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.seconds + other.seconds, self.count + other.count)

    def __sub__(self, other: "Timing") -> "Timing":
        return Timing(self.seconds - other.seconds, self.count - other.count)


class Lateness(Struct, frozen=True):
    """Requests or tokens, counted against the highest bucket edge that is within a percentile's target."""

    count: float = 0.0
    # By ascending edge, the count above it. Each edge is given as a multiple of `edge_s`.
    over: Mapping[float, float] = {}
    edge_s: float = 0.0  # The target's own edge.

    @property
    def late(self) -> float:
        """The count above the target's own edge."""
        return self.over.get(1.0, 0.0)

    def __add__(self, other: "Lateness") -> "Lateness":
        """Both must have the same edges."""
        over = {edge: count + other.over[edge] for edge, count in self.over.items()}
        return Lateness(self.count + other.count, over, self.edge_s)


# Labels tell apart the models, engines and priorities on a page. The requests with one set are a stream.
Labels = frozenset[tuple[str, str]]
STEPS_LABEL = ("__source__", "steps")  # Marks a time per token that dvfsd has taken from a count of steps.
# Streams that differ only in these labels are replicas of one model: in vLLM, SGLang and Ray Serve.
REPLICA_LABELS = frozenset({"engine", "dp_rank", "ReplicaId", "WorkerId"})


def overlap(first: Labels, second: Labels) -> bool:
    """Whether two series may count the same requests: no label has one value here and another there."""
    both = first | second
    return len(dict(both)) == len(both)


class ServerReading(Struct, frozen=True):
    """What a server did since the scrape before this one."""

    url: str
    end_s: float
    problem: str = ""  # Why there are no figures, and the fix.
    unmeasured: str = ""  # Why the figures that there are cannot show whether a target holds, and the fix.
    unloaded: bool = False  # llama.cpp's router has not loaded the model, so there is no work or figure.
    engine: str = ""
    models: frozenset[str] = frozenset()  # As the page names them.
    listener: Job | None = None
    family: frozenset[int] = frozenset()  # Those of `Demand.pids` that the listener started.
    user_trusted: bool = True  # If the listener's user is not trusted, it may steer only its own job's GPUs.
    tokens: float = 0.0  # The tokens that it generated.
    running: float = 0.0  # The requests that were running at the end.
    queues: Mapping[Labels, float] = {}  # The requests that were waiting in each queue at the end.
    timings: Mapping[tuple[Latency, Labels], Timing] = {}  # Only those that have something new.
    lateness: Mapping[tuple[Percentile, Labels], Lateness] = {}  # Only those that have something new.
    # The end of a sentence that tells the operator how to give this engine's histograms another bucket.
    how_to_add_an_edge: str = ""
    excused: frozenset[Latency] = frozenset()  # The latencies that a prefill or decode worker has no part in.
    lag_s: float = 0.0  # How far back the timings reach, if a request is timed only when it ends.
    wait_s: float = 0.0  # The time until the next scrape.
