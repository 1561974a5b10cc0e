"""The named nodes."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dvfsd.base.errors import InputError
from dvfsd.gpu.records import Counter
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import NODES, build_node


@pytest.mark.parametrize(("name", "count"), [("dgx2", 16), ("h100", 8), ("mixed", 8), ("mixed-a100", 4)])
def test_every_card_is_marked_simulated_and_jobs_come_and_go(name, count):
    now = [0.0]
    node = build_node(name, lambda: now[0])
    cards = [node.open(index).card for index in range(node.connect())]
    assert len({card.uuid for card in cards if card.simulated}) == count
    seen = set()
    for now[0] in range(0, 2000, 4):
        seen.add(tuple(map(node.identify, node.open(0).read({Counter.PROCESSES}).pids)))
    assert () in seen
    assert len(seen) >= 4
    assert (None,) not in seen


def test_the_dgx2s_cards_differ_by_23_percent_on_the_same_work():
    now = [0.0]
    node = build_node("dgx2", lambda: now[0], empty=True)
    node.start([Step(KERNELS["fp32"])], range(16))
    now[0] = 10.0
    joules = [node.truth(index).energy_j for index in range(16)]
    assert max(joules) / min(joules) == pytest.approx(1.23)
    assert len(set(joules)) == 16


def test_reading_a_node_does_not_change_what_it_does():
    now = [0.0]
    watched, unwatched, other = (build_node("h100", lambda: now[0], seed) for seed in (5, 5, 6))
    for now[0] in range(1, 900):
        watched.open(6).read(set(Counter))
    assert watched.truth(6) == unwatched.truth(6) != other.truth(6)


def test_a_thread_for_each_gpu_can_read_and_write_at_once():
    node = build_node("h100", itertools.count(0.0, 0.05).__next__)

    def use(index):
        joules = []
        for turn in range(200):
            node.controls(index).lock_clocks(345, 1000 + turn)
            joules.append(node.open(index).read(set(Counter)).energy_j)
        return joules

    with ThreadPoolExecutor(8) as pool:
        for joules in pool.map(use, range(8)):
            assert joules == sorted(joules)
            assert joules[-1] > joules[0]


def test_an_unknown_name_is_answered_with_the_known_ones():
    with pytest.raises(InputError, match=", ".join(NODES)):
        build_node("dgx3", time.monotonic)
