"""`dvfsd run`: the daemon."""

import os
import sys
from zlib import crc32

from dvfsd.cli.choosing import NodeArgument, SimulateOption, simulated_node
from dvfsd.cli.common import ConfigOption
from dvfsd.daemon.lifecycle import Node, run_daemon
from dvfsd.daemon.logs import logging_to_stderr
from dvfsd.drivers import open_driver
from dvfsd.jobs.identify import Identifier
from dvfsd.paths import given_node_name


def run(node: NodeArgument = None, simulate: SimulateOption = False, config: ConfigOption = None) -> None:
    """Run the daemon. It logs the address of its metrics."""
    if name := simulated_node(node, simulate):
        simulated = open_driver(name, seed=crc32(given_node_name().encode()))
        chosen = Node(simulated, simulated.identify, name)
    else:
        chosen = Node(open_driver(), Identifier())
    with logging_to_stderr():
        restart = run_daemon(chosen, config)
    if restart:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
