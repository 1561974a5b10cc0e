"""The configuration's keys, types and defaults.

`document.py` reads the YAML into these records. The function in an `Annotated` type parses that key's text.
In an override, a rule or a schedule, a setting of None leaves the inherited value as it is.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.config import hostlist, values
from dvfsd.config.records import EngineNames, Latency, Mode, PolicyName, Server, SlowdownOf, WorkClass
from dvfsd.gpu.records import Lever

# The ranges are wide. They are there to catch a value in the wrong unit, such as GHz or kW.
Budget = Annotated[float, values.parse_budget]
Megahertz = Annotated[int, values.whole_number(100, 10_000, "MHz")]
HostWatts = Annotated[float, values.number(0, 10_000, "W")]
LimitWatts = Annotated[float, values.number(10, 1_000_000, "W")]
AbsolutePath = Annotated[Path, values.parse_path]
Seconds = Annotated[float, values.parse_latency]
Wait = Annotated[float, values.parse_wait]
Statistic = Annotated[str, values.parse_statistic]
Selector = Annotated[str, values.parse_selector]
Series = Annotated[str, values.parse_series]
TimedSeries = Annotated[str, values.parse_timed_series]
TimeOfDay = Annotated[str, values.parse_time_of_day]

MAX_SERVERS = 64  # Each server is scraped by a thread of its own, so their number is limited.
NODE_BUDGET = "node"  # The name under which gpu_power_budget_watts is reported, beside the power groups.


class Match(Struct, frozen=True):
    """Selects GPUs. Every key that is given must match."""

    uuid: str | None = None
    index: Annotated[int, values.whole_number(0, 1023)] | None = None
    name: str | None = None  # A shell-style pattern.
    board: str | None = None
    architecture: str | None = None
    hostname: Annotated[str, hostlist.parse_hosts] | None = None


class GpuOverride(Struct, frozen=True):
    match: Match
    mode: Mode | None = None
    policy: PolicyName | None = None
    slowdown_budget: Budget | None = None
    slowdown_of: SlowdownOf | None = None
    latency_sensitive: bool | None = None
    tune_graphics: bool | None = None
    deep_idle_after: Wait | None = None
    host_watts_per_gpu: HostWatts | None = None
    fixed_clocks_mhz: dict[WorkClass, Megahertz] = {}
    min_clocks_mhz: dict[WorkClass, Megahertz] = {}
    profile: str | None = None
    lever: Lever | None = None

    def __post_init__(self) -> None:
        if self.lever is Lever.MEMORY_LOCK:
            raise InputError("the lever memory_lock cannot tune work. To use it, set deep_idle_after.")


class PowerGroup(Struct, frozen=True):
    name: str
    watts: LimitWatts
    match: tuple[Match, ...]  # A GPU that fits any of them is in the group.
    per_board: bool = False  # Each board among those GPUs gets these watts to itself.

    def __post_init__(self) -> None:
        if self.name == NODE_BUDGET:
            raise InputError(f"the name {NODE_BUDGET!r} is taken by gpu_power_budget_watts. Choose another.")
        if not self.match:
            raise InputError("match is empty. List the group's GPUs, like [{index: 0}, {index: 1}].")


class TimeUnit(str, Enum):
    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"


class ServerEngine(Struct, frozen=True):
    """An engine that dvfsd does not know, by the names of its metrics."""

    name: str
    time_per_token: TimedSeries | None = None
    time_to_first_token: TimedSeries | None = None
    unit: TimeUnit = TimeUnit.SECONDS
    tokens: Series | None = None
    waiting: Series | None = None
    running: Series | None = None
    steps: Series | None = None

    def __post_init__(self) -> None:
        if self.steps and not self.running:
            raise InputError("steps can be timed only while requests are known to run. Add running.")

    @property
    def names(self) -> EngineNames:
        def listed(series: str | None) -> tuple[str, ...]:
            return (series,) if series else ()

        return EngineNames(
            name=self.name,
            time_per_token=listed(self.time_per_token),
            time_to_first_token=listed(self.time_to_first_token),
            unit_s={"s": 1.0, "ms": 1e-3, "us": 1e-6}[self.unit.value],
            tokens=listed(self.tokens),
            waiting=listed(self.waiting),
            running=listed(self.running),
            steps=listed(self.steps),
            described=True,
        )


class ServerTarget(Struct, frozen=True):
    url: Annotated[str, values.parse_url]
    time_per_token: Seconds | dict[Statistic, Seconds] | None = None  # A bare value is a mean.
    time_to_first_token: Seconds | dict[Statistic, Seconds] | None = None
    match: tuple[Match, ...] = ()  # If empty, the GPUs are those of the job that listens on the url's port.
    key_file: AbsolutePath | None = None  # Holds the server's API key.
    user: str | None = None  # Who runs the server. A stranger's process on its port is refused.
    engine: ServerEngine | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for latency in self.server.strictest_s:
            if self.engine and not getattr(self.engine, latency.value):
                raise InputError(f"its engine names no metric for the target {latency.value}. Add one.")
        for target in self.server.percentiles if self.engine else ():
            time, slash, _ = getattr(self.engine, target.latency.value).partition(" / ")
            # Where the time is a histogram's sum, the buckets are found beside it.
            if slash and not time.partition("{")[0].endswith("_sum"):
                raise InputError(
                    f"p{target.percent:g} needs a histogram, and its engine gives {target.latency.value} "
                    "as two counters. Name a histogram there, or make the target a mean."
                )

    @property
    def server(self) -> Server:
        targets_s, percentiles = values.split_targets({each: getattr(self, each.value) for each in Latency})
        return Server(
            self.url,
            targets_s,
            self.key_file,
            matched=bool(self.match),
            user=self.user or "",
            engine=self.engine.names if self.engine else None,
            percentiles=percentiles,
            name=self.name or "",
        )


def with_names(servers: Sequence[ServerTarget]) -> list[ServerTarget]:
    """An entry with no name is called after its place in the list."""
    return [replace(each, name=each.name or f"server-{place}") for place, each in enumerate(servers, 1)]


class JobRule(Struct, frozen=True):
    """A default for the jobs that fit every selector given. The first such rule to set a key decides it."""

    slowdown_budget: Budget | None = None
    partition: Selector | None = None
    qos: Selector | None = None
    account: Selector | None = None
    tune: bool | None = None  # Opts these jobs in or out.
    namespace: Selector | None = None
    labels: dict[str, str] = {}
    slowdown_of: SlowdownOf | None = None


class Jobs(Struct, frozen=True):
    opt_in: bool = False
    allow_opt_out: bool = True
    # If this is not set, it follows allow_opt_out, since a target can force full speed.
    allow_latency_targets: bool | None = None
    min_slowdown_budget: Budget = 0.0  # The bounds on what a user may ask for, in either measure.
    max_slowdown_budget: Budget = 0.25
    rules: tuple[JobRule, ...] = ()

    def __post_init__(self) -> None:
        for number, rule in enumerate(self.rules, start=1):
            if rule.slowdown_budget is None and rule.slowdown_of is None and rule.tune is None:
                raise InputError(f"rule {number} does nothing. Give it slowdown_budget, slowdown_of or tune.")
        if self.min_slowdown_budget > self.max_slowdown_budget:
            highest = values.format_budget(self.max_slowdown_budget)
            raise InputError(f"min_slowdown_budget is above max_slowdown_budget ({highest}). Change one.")


class Kubernetes(Struct, frozen=True):
    watch: bool = False
    kubeconfig: AbsolutePath | None = None  # By default, the service account of the daemon's own pod.


class Schedule(Struct, frozen=True):
    name: str
    days: Annotated[tuple[str, ...], values.parse_days] = values.DAYS
    start: TimeOfDay = "00:00"
    end: TimeOfDay = "24:00"  # An end before the start is on the next day.
    slowdown_budget: Budget | None = None
    gpu_power_budget_watts: LimitWatts | None = None
    slowdown_of: SlowdownOf | None = None

    def __post_init__(self) -> None:
        if self.start in (self.end, "24:00"):
            raise InputError("the window has no length. For a whole day, leave out start and end.")


class Config(Struct, frozen=True):
    mode: Mode = Mode.OBSERVE
    policy: PolicyName = PolicyName.ADAPTIVE
    slowdown_budget: Budget = 0.05  # Infinite when "unlimited".
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME
    # Allow only clocks at which even work that slows in step with the clock keeps the budget.
    latency_sensitive: bool = False
    # Whether a GPU that runs graphics may be capped.
    tune_graphics: bool = False
    # How long a process may hold a GPU idle before its memory clock is lowered too. It is in seconds, and
    # infinite when "off".
    deep_idle_after: Wait = math.inf
    # Each GPU's share of the rest of the node's power, which a longer run also costs.
    host_watts_per_gpu: HostWatts = 0.0
    fixed_clocks_mhz: dict[WorkClass, Megahertz] = {}
    min_clocks_mhz: dict[WorkClass, Megahertz] = {}
    gpu_power_budget_watts: LimitWatts | None = None
    power_groups: tuple[PowerGroup, ...] = ()
    # A job that spans nodes is measured by lifting their caps at the same moments. If it has no cluster-wide
    # id, the nodes with the same sync_group do that together.
    sync_group: str = "default"
    listen: Annotated[str, values.parse_listen] = "127.0.0.1:19480"
    state_dir: AbsolutePath = Path("/var/lib/dvfsd")
    profile_dir: AbsolutePath = Path("/etc/dvfsd/profiles")
    gpus: tuple[GpuOverride, ...] = ()
    jobs: Jobs = Jobs()
    kubernetes: Kubernetes = Kubernetes()
    servers: tuple[ServerTarget, ...] = ()
    schedules: tuple[Schedule, ...] = ()
    timezone: Annotated[str, values.parse_timezone] | None = None  # The node's own by default.
    history_days: Annotated[int, values.whole_number(1, 36_500, "days")] = 400
    price_per_kwh: Annotated[float, values.number(0, 1_000_000)] | None = None
    currency: Annotated[str, str] = ""  # Taken as written. A plain `str` is a name, which may not be empty.
    co2_grams_per_kwh: Annotated[float, values.number(0, 5_000, "g")] | None = None

    def __post_init__(self) -> None:
        _check_servers(self.servers)
        for key, sections in (("power_groups", self.power_groups), ("schedules", self.schedules)):
            for name, uses in Counter(section.name for section in sections).items():
                if uses > 1:
                    raise InputError(f"{key}: the name {values.quoted(name)} is repeated. Rename one.")


def _check_servers(servers: tuple[ServerTarget, ...]) -> None:
    if len(servers) > MAX_SERVERS:
        raise InputError(f"servers has more than the limit of {MAX_SERVERS} entries. Shorten it.")
    seen = set()
    urls: dict[str | None, str] = {}
    for entry in with_names(servers):
        if urls.setdefault(entry.name, entry.url) != entry.url:
            raise InputError(f"servers: two are called {entry.name!r}. Give each its own name.")
        if not entry.server.strictest_s:
            raise InputError(
                f"servers: {entry.url} has no target. Add time_per_token or time_to_first_token."
            )
        # One file may serve many nodes, so a url may come again in an entry for other hosts.
        hosts = frozenset(match.hostname for match in entry.match if match.hostname)
        if (entry.url, hosts) in seen:
            raise InputError(f"servers: {entry.url} is repeated. Give its targets and GPUs in one entry.")
        seen.add((entry.url, hosts))
