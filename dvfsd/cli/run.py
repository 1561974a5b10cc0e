"""`dvfsd run`: the daemon."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, TypeVar
from zlib import crc32

import typer
from msgspec.structs import replace

from dvfsd.base.errors import AbsentError, DvfsdError, InputError
from dvfsd.base.paths import CONFIG_FILE, given_node_name
from dvfsd.cli.choosing import SimulateOption, simulated_node
from dvfsd.cli.common import SimulationConfigOption
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.load import load_config
from dvfsd.config.records import Mode, SlowdownOf
from dvfsd.config.schema import Config
from dvfsd.config.values import parse_budget, parse_choice
from dvfsd.daemon.kubernetes import ConfigMap
from dvfsd.daemon.lifecycle import Node, run_daemon
from dvfsd.daemon.logs import logging_to_stderr
from dvfsd.daemon.systemd import under_systemd
from dvfsd.daemon.terminal import Terminal
from dvfsd.drivers import open_driver
from dvfsd.jobs.identify import Identifier
from dvfsd.servers.http import HttpSource
from dvfsd.servers.owners import Owners

DEMO_NODE = "demo"  # What `dvfsd run` simulates by default. Other commands use `choosing.DEFAULT_NODE`.
# On the service's own port, a simulation could neither run beside the service nor let it start again.
SIMULATED_LISTEN = "127.0.0.1:19481"

T = TypeVar("T")


def run(
    node: Annotated[
        str | None,
        typer.Argument(metavar="NODE", help=f"After --simulate, the node. Default: {DEMO_NODE}."),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            metavar="observe|control",
            autocompletion=lambda: [each.value for each in Mode],
            help="Only control sets clocks. Default: as configured, else observe, or control if simulated.",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE", help="The slowdown allowed, such as 3%. Default: as configured, else 5%."
        ),
    ] = None,
    slowdown_of: Annotated[
        str | None,
        typer.Option(
            metavar="busy_time|run_time",
            autocompletion=lambda: [each.value for each in SlowdownOf],
            help="The time that the budget is a share of. run_time suits only jobs that run to an end. "
            "Default: as configured, else busy_time.",
        ),
    ] = None,
    simulate: SimulateOption = False,
    config: SimulationConfigOption = None,
) -> None:
    """Run the daemon. It logs the address of its metrics. Ctrl-C stops it and restores the GPUs."""
    terminal = Terminal() if _at_terminal() else None
    name = simulated_node(node, simulate, DEMO_NODE)
    with_options = partial(
        _with_options,
        mode=_parsed("--mode", mode, partial(parse_choice, Mode)),
        budget=_parsed("--budget", budget, parse_budget),
        slowdown_of=_parsed("--slowdown-of", slowdown_of, partial(parse_choice, SlowdownOf)),
    )
    chosen, defaults = _simulated(name) if name else _real()
    load = partial(load_config_or_defaults, simulated=True) if name else load_config
    with logging_to_stderr(), _retried_while_absent():
        restart = run_daemon(
            chosen,
            lambda: with_options(load(config, defaults)),
            ConfigMap(config or CONFIG_FILE),
            terminal=terminal,
        )
    # Only a new process can load the library of a driver that has been upgraded.
    if restart:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _real() -> tuple[Node, Config]:
    identify = Identifier()
    return Node(open_driver(), identify, partial(HttpSource, identify=identify, owners=Owners())), Config()


def _simulated(name: str) -> tuple[Node, Config]:
    from dvfsd.sim.nodes import default_servers  # Late, so that a real node never loads the simulator.
    from dvfsd.sim.server import SimSource

    # The seed comes from the node's name, so that the nodes of a simulated fleet run different jobs.
    simulated = open_driver(name, seed=crc32(given_node_name().encode()))
    node = Node(simulated, simulated.identify, partial(SimSource, simulated.world), name)
    return node, Config(mode=Mode.CONTROL, listen=SIMULATED_LISTEN, servers=default_servers(name))


@contextmanager
def _retried_while_absent() -> Iterator[None]:
    """Under systemd, exit with status 1 and not 2 when a file is missing.

    The unit does not restart after status 2, which means a bad configuration. A missing file may yet appear.
    """
    try:
        yield
    except AbsentError as error:
        if under_systemd():
            raise DvfsdError(str(error)) from error
        raise


def _parsed(option: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    """An option that replaces a key of the configuration is read as that key is, with the same messages."""
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise InputError(f"{option} {error}") from None


def _with_options(
    config: Config, mode: Mode | None, budget: float | None, slowdown_of: SlowdownOf | None
) -> Config:
    """The options replace the file's top-level keys, at the start and at every reload."""
    if mode is Mode.OBSERVE:  # Whoever asks to observe expects that no GPU is written to.
        config = replace(config, gpus=tuple(replace(override, mode=None) for override in config.gpus))
    return replace(
        config,
        mode=mode or config.mode,
        slowdown_budget=config.slowdown_budget if budget is None else budget,
        slowdown_of=slowdown_of or config.slowdown_of,
    )


def _at_terminal() -> bool:
    """Whether a person started the daemon and is watching it. `nohup` redirects both of these."""
    return (os.isatty(0) or os.isatty(2)) and not under_systemd()
