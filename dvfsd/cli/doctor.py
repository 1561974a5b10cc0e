"""`dvfsd doctor`.

A lever is the driver's control by which dvfsd slows a GPU, such as locked clocks or the power limit. A
profile has a card's curves of power and time against the clock, one for each class of work. An obstacle is
anything that would keep mode `control` from setting clocks.
"""

from collections.abc import Iterable, Iterator
from enum import Enum

import typer
from msgspec.structs import asdict

from dvfsd.admin.doctor import Checkup, GpuCheckup, check_node
from dvfsd.base.errors import DvfsdError
from dvfsd.base.text import printable
from dvfsd.cli.common import ConfigOption, JsonOption, print_json
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.records import Mode, WorkClass
from dvfsd.drivers import open_driver
from dvfsd.gpu.records import Counter, Lever


def doctor(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show each card's counters, lever and profile, and what stands in the way of control. Only reads."""
    driver = open_driver()
    checkup = check_node(driver, load_config_or_defaults(config))
    version = None if checkup.driver_problem else driver.version()
    if json:
        print_json({"driver_version": version, **asdict(checkup)})
    elif version:
        print("\n".join(map(printable, _lines(checkup, version))))
    if checkup.driver_problem:
        raise DvfsdError(checkup.driver_problem)
    if not _works_as_configured(checkup):
        raise typer.Exit(1)


def _works_as_configured(checkup: Checkup) -> bool:
    """Whether every GPU is up, the daemon has no problem, and nothing blocks a GPU that is to be tuned.

    An obstacle is no failure on a GPU that is meant to be observed or, as under MIG, can only be.
    """
    tuned = (gpu for gpu in checkup.gpus if gpu.mode is Mode.CONTROL and gpu.levers)
    blocked = (gpu.obstacles or checkup.obstacles for gpu in tuned)
    return all(gpu.up for gpu in checkup.gpus) and not any(blocked) and not checkup.daemon_problems


def _lines(checkup: Checkup, version: str) -> Iterator[str]:
    yield f"NVIDIA driver {version}; the daemon is {'running' if checkup.daemon_running else 'not running'}."
    for gpu in checkup.gpus:
        yield ""
        yield from _gpu_lines(gpu) if gpu.up else [f"GPU {gpu.index}: down"]
    yield ""
    yield from (f"Warning: {warning}" for warning in checkup.warnings)
    if checkup.daemon_problems:
        yield "The running daemon reports:"
        yield from (f"  {problem}" for problem in checkup.daemon_problems)
    of_gpus = (f"GPU {gpu.index}: {obstacle}" for gpu in checkup.gpus for obstacle in gpu.obstacles)
    if obstacles := [*checkup.obstacles, *of_gpus]:
        yield "In the way of control:"
        yield from (f"  {obstacle}" for obstacle in obstacles)
    elif not checkup.daemon_problems:
        yield "Nothing that can be read stands in the way of control. `dvfsd selftest` tries each lever."


def _gpu_lines(gpu: GpuCheckup) -> Iterator[str]:
    links = gpu.link_capacity_bytes_per_second
    fallbacks = _names(lever for lever in gpu.levers if lever is not gpu.lever)
    details = {
        "uuid": gpu.uuid,
        "mode": gpu.mode and gpu.mode.value,
        "profile": _profile(gpu),
        "lever": gpu.lever and gpu.lever.value + (fallbacks and f" (it also has {fallbacks})"),
        "clocks": gpu.sm_clock_range_mhz and "{} to {} MHz".format(*gpu.sm_clock_range_mhz),
        "deep idle": gpu.deep_idle,
        "limit": gpu.power_limit_watts and f"{gpu.power_limit_watts:g} W",
        "nvidia": _power_features(gpu),
        "links": ", ".join(f"{link.value} {rate / 1e9:.0f} GB/s" for link, rate in links.items()),
        "counters": _names(counter for counter in gpu.counters if counter not in gpu.failing_counters),
        "failing": _names(gpu.failing_counters),
        "lacks": _names(counter for counter in Counter if counter not in gpu.counters),
    }
    yield f"GPU {gpu.index}: {gpu.name} ({gpu.architecture}, board {gpu.board or 'unknown'})"
    # This is a list of labelled lines, not a table. `format_table` would add a header row, and fit the
    # labels' column to each GPU in turn, whereas a fixed width keeps the values of all GPUs in line.
    yield from (f"  {label:<9} {text}" for label, text in details.items() if text)
    yield from (f"  {'note':<9} {note}" for note in gpu.notes)


def _power_features(gpu: GpuCheckup) -> str:
    features = []
    if gpu.power_profiles is not None:
        features.append(f"workload power profile {', '.join(gpu.power_profiles) or 'none'}")
    if gpu.power_smoothing is not None:
        features.append(f"power smoothing {'on' if gpu.power_smoothing else 'off'}")
    return "; ".join(features)


def _profile(gpu: GpuCheckup) -> str | None:
    """The profile's name, with a warning if most of its curves were never measured on such a card."""
    if len(gpu.assumed_classes) <= len(WorkClass) / 2:
        return gpu.profile
    # Without a lever that sets the clock, there is nothing to sweep.
    measurable = {Lever.LOCKED_CLOCKS, Lever.APPLICATION_CLOCKS}.intersection(gpu.levers)
    advice = f" `dvfsd calibrate --gpu {gpu.index}` measures it." if measurable else ""
    return f"{gpu.profile}, which is mostly assumed for this card.{advice}"


def _names(members: Iterable[Enum]) -> str:
    return ", ".join(member.value for member in members)
