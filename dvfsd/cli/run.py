"""`dvfsd run`: the daemon."""

import os
import sys
import time
from zlib import crc32

from dvfsd.cli.choosing import NodeArgument, SimulateOption, simulated_node
from dvfsd.cli.common import ConfigOption
from dvfsd.daemon.lifecycle import Node, run_daemon
from dvfsd.daemon.logs import logging_to_stderr
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.jobs.identify import Identifier
from dvfsd.paths import given_node_name
from dvfsd.sim.nodes import build_node


def run(node: NodeArgument = None, simulate: SimulateOption = False, config: ConfigOption = None) -> None:
    """Run the daemon. It logs the address of its metrics."""
    if name := simulated_node(node, simulate):
        simulated = build_node(name, time.monotonic, seed=crc32(given_node_name().encode()))
        chosen = Node(simulated, simulated.identify, name)
    else:
        chosen = Node(NvmlDriver(), Identifier())
    with logging_to_stderr():
        restart = run_daemon(chosen, config)
    if restart:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
