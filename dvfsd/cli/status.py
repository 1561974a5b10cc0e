"""`dvfsd status`: what the running daemon is doing with each GPU, and why."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
import typer

from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.cli.common import JsonOption, UnreadConfigOption, print_json, warn
from dvfsd.cli.status_text import render
from dvfsd.daemon.control.client import NoDaemonError, request, runtime_dirs
from dvfsd.daemon.control.protocol import Status, StatusRequest

REFRESH_S = 1.0

SimulatedOption = Annotated[
    bool, typer.Option("--simulate", help="Ask the simulated daemon, even if a real one runs too.")
]


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
    simulated: SimulatedOption = False,
    config: UnreadConfigOption = None,
) -> None:
    """Show each GPU's class, clock, watts, saving and slowdown, and the reason for its clock."""
    ask = partial(request, StatusRequest(), Status, simulated=simulated or None)
    show = _print_json if as_json else _print_text
    try:
        first = ask()
    except NoDaemonError as error:
        raise NoDaemonError(f"{error}{_leftovers()}") from None
    if not watch:
        show(first)
        return
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _watch_live(first, ask)
        else:
            _watch_plain(first, ask, show, separator="" if as_json else "\n")


def _leftovers() -> str:
    """A warning if a journal lists settings that dvfsd made on GPUs and has not undone."""
    if not any(Journal(directory).entries() for directory in runtime_dirs(simulated=False)):
        return ""
    return " Settings remain on some GPUs: run `dvfsd restore`, unless `calibrate` or `selftest` is at work."


def _print_json(node: Status) -> None:
    print_json(msgspec.to_builtins(node))


def _print_text(node: Status) -> None:
    print(render(node, shutil.get_terminal_size() if sys.stdout.isatty() else None))


def _watch_plain(
    first: Status, ask: Callable[[], Status], show: Callable[[Status], None], separator: str
) -> None:
    show(first)
    while True:
        print(end=separator, flush=True)
        time.sleep(REFRESH_S)
        try:
            show(ask())
        except DvfsdError as error:  # The daemon may only be restarting.
            warn(str(error))


def _watch_live(first: Status, ask: Callable[[], Status]) -> None:
    from rich.live import Live
    from rich.text import Text

    text = render(first, shutil.get_terminal_size())
    with Live(auto_refresh=False, screen=True) as live:
        while True:
            live.update(Text(text), refresh=True)
            time.sleep(REFRESH_S)
            try:
                text = render(ask(), shutil.get_terminal_size())
            except DvfsdError as error:
                text = f"dvfsd: {error}"
