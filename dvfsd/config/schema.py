"""The configuration's keys, types and defaults."""

from pathlib import Path

import msgspec

from dvfsd.records import Lever, Mode, PolicyName, WorkClass


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Match(Section, frozen=True):
    """Selects GPUs. Every key that is given must match."""

    uuid: str | None = None
    index: int | None = None
    name: str | None = None  # A shell-style pattern.
    board: str | None = None


class GpuOverride(Section, frozen=True):
    match: Match
    mode: Mode | None = None
    policy: PolicyName | None = None
    slowdown_budget: float | None = None
    latency_sensitive: bool | None = None
    host_watts_per_gpu: float | None = None
    fixed_clocks_mhz: dict[WorkClass, int] = {}
    min_clocks_mhz: dict[WorkClass, int] = {}
    profile: str | None = None
    lever: Lever | None = None


class PowerGroup(Section, frozen=True):
    name: str
    watts: float
    match: tuple[Match, ...]  # A GPU that fits any of them is in the group.
    per_board: bool = False  # Each board among those GPUs gets these watts to itself.


class JobRule(Section, frozen=True):
    """A budget for Slurm jobs. Every selector that is given must match, and the first such rule wins."""

    slowdown_budget: float
    partition: str | None = None
    qos: str | None = None
    account: str | None = None


class Jobs(Section, frozen=True):
    opt_in: bool = False
    allow_opt_out: bool = True
    min_slowdown_budget: float = 0.0  # The bounds on what a user may ask for.
    max_slowdown_budget: float = 0.25
    rules: tuple[JobRule, ...] = ()


class Schedule(Section, frozen=True):
    name: str
    days: tuple[str, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
    start: str = "00:00"
    end: str = "24:00"  # An end before the start is on the next day.
    slowdown_budget: float | None = None
    gpu_power_budget_watts: float | None = None


class Config(Section, frozen=True):
    mode: Mode = Mode.OBSERVE
    policy: PolicyName = PolicyName.ADAPTIVE
    slowdown_budget: float = 0.05  # Infinite when "unlimited".
    latency_sensitive: bool = False
    host_watts_per_gpu: float = 0.0
    fixed_clocks_mhz: dict[WorkClass, int] = {}
    min_clocks_mhz: dict[WorkClass, int] = {}
    gpu_power_budget_watts: float | None = None
    power_groups: tuple[PowerGroup, ...] = ()
    sync_group: str = "default"
    listen: str = "127.0.0.1:19480"
    state_dir: Path = Path("/var/lib/dvfsd")
    profile_dir: Path = Path("/etc/dvfsd/profiles")
    gpus: tuple[GpuOverride, ...] = ()
    jobs: Jobs = Jobs()
    schedules: tuple[Schedule, ...] = ()
    timezone: str | None = None  # For schedules and reports; the node's own by default.
    history_days: int = 400
    price_per_kwh: float | None = None
    currency: str = ""
    co2_grams_per_kwh: float | None = None
