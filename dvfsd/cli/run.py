"""`dvfsd run`: the daemon."""

import os
import sys
import time
from typing import Annotated

import typer

from dvfsd.cli.common import ConfigOption
from dvfsd.daemon.lifecycle import Node, run_daemon
from dvfsd.daemon.logs import logging_to_stderr
from dvfsd.errors import InputError


def run(
    node: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="After --simulate, the node. Default: dgx2.")
    ] = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Tune a simulated node, and touch no real GPU.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Run the daemon. It logs the address of its metrics."""
    if node is not None and not simulate:
        raise InputError(f"{node!r} needs an option before it: --simulate NODE, or --config FILE.")
    chosen = _simulated_node(node) if simulate else _real_node()
    with logging_to_stderr():
        restart = run_daemon(chosen, config)
    if restart:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


# Each imports its own side, so that a real daemon holds no simulator and a simulated one no NVML.


def _real_node() -> Node:
    from dvfsd.gpu.nvml import NvmlDriver
    from dvfsd.jobs.identify import Identifier

    return Node(NvmlDriver(), Identifier())


def _simulated_node(name: str | None) -> Node:
    from dvfsd.sim.nodes import DEFAULT_NODE, build_node

    name = name or DEFAULT_NODE
    simulated = build_node(name, time.monotonic)
    return Node(simulated, simulated.identify, name)
