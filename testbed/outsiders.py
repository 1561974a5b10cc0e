"""What others do to a simulated card, which never happens on a node of `--simulate`."""

import math


def limit_from_controller(node, index, limit_w=math.inf):
    """Enforce a power limit out of band, or lift it. The requested limit stays as it is."""
    with node.world.present():
        node.cards[index].controller_limit_w = limit_w
        node.world.enforce_settings(node.cards[index])


def add_idle_process(node, index, job):
    """Have a job hold a context on the card for good, as a forgotten notebook does."""
    with node.world.present():
        node.world.jobs[pid := node.world.next_pid()] = job
        node.open(index).readings.idle_pids += (pid,)
