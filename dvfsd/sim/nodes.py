"""The named nodes of `dvfsd run --simulate`, on which jobs come and go for ever."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.config.schema import ServerTarget
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sim.card import SimCard
from dvfsd.sim.jobs import Serving, Step, rest
from dvfsd.sim.kernels import KERNELS, SPIN
from dvfsd.sim.recorded import RECORDINGS, looped, recording
from dvfsd.sim.server import URL, ServedModel, SimServer, chat
from dvfsd.sim.specs import A100, GTX_1080_TI, H100, L40S, RTX_8000, TITAN_V, V100, CardSpec
from dvfsd.sim.world import SimNode, World

JOB_S = (180.0, 600.0)  # A job's length is drawn from this range.
GAP_S = (5.0, 30.0)  # The cards stand empty between jobs.
DGX2_POWER_SPREAD = 0.23  # The DGX-2's hungriest card draws this share more than its most frugal one.
# A request is prefill, and then decoding.
REQUEST = (Step(KERNELS["tensor"], 0.15), Step(KERNELS["decode"], 0.45))
SERVER_TARGET = ServerTarget(  # The simulated server's latency targets, in seconds.
    URL, time_per_token={"mean": 0.015, "p99": 0.075}, time_to_first_token={"mean": 0.2, "p95": 0.5}
)
SERVER_DAY_S = 600.0  # The server's load rises and falls once in this time.
# This is one question to a model on a workstation.
QUESTION = (Step(KERNELS["tensor"], 0.5), Step(KERNELS["decode"], 12.0))
QUESTIONS_PER_HOUR = 4
WEEK_S = 7 * 24 * 3600.0


class Queue(Struct, frozen=True):
    """Jobs that take turns on some of a node's cards."""

    indices: tuple[int, ...]
    kinds: tuple[str, ...]  # Each is a kernel's or a recording's name, or one of the kinds in `_steps`.


class Layout(Struct, frozen=True):
    specs: tuple[CardSpec, ...]
    queues: tuple[Queue, ...]
    served: tuple[int, ...] = ()  # The cards of an inference server.


def _varied(spec: CardSpec, cards: int, spread: float) -> tuple[CardSpec, ...]:
    """Cards of one model whose power differs by up to `spread`, in a shuffled order."""
    # Stepping by 7 shuffles the ranks, as long as the number of cards is no multiple of 7.
    ranks = [index * 7 % cards for index in range(cards)]
    return tuple(replace(spec, power_scale=(1 + spread) ** (rank / (cards - 1) - 0.5)) for rank in ranks)


NODES = {
    "demo": Layout(
        (*_varied(H100, 3, 0.06), L40S),
        (
            Queue((0,), ("train_short_steps", "train_accumulate_and_save")),
            Queue((1,), ("host_and_gpu_in_turn", "train_waiting_for_loader")),
            Queue((3,), ("local_model",)),
        ),
        served=(2,),
    ),
    "dgx2": Layout(
        _varied(V100, 16, DGX2_POWER_SPREAD),
        (
            Queue((0,), ("stream", "fp32")),
            Queue((1,), ("fp32", "stencil")),
            Queue((2,), ("host_transfer", "decode")),
            Queue((3,), ("notebook", "stream")),
            Queue((4, 5, 6, 7), ("training", "pipeline")),
            Queue((8, 9), ("collective", "training")),
            Queue((10,), ("tensor", "fp64")),
            Queue((11,), ("phases", "launches")),
            Queue((12,), ("serving", "phases")),
            Queue((13,), ("stencil", "tensor")),
            Queue((14,), ("decode", "notebook")),
        ),
    ),
    "h100": Layout(
        _varied(H100, 8, 0.06),
        (
            Queue((0,), ("serve_chat_medium", "batch_inference")),
            Queue((1,), ("train_short_steps", "rl_rollout_and_update")),
            Queue((2,), ("serve_chat_light", "host_and_gpu_in_turn", "host_transfer")),
            Queue((3,), ("notebook", "serve_embeddings", "train_graph_net")),
            Queue((4, 5), ("train_accumulate_and_save", "collective", "pipeline")),
            Queue((6,), ("serve_chat_heavy", "solver_time_steps")),
            Queue((7,), ("train_waiting_for_loader", "rl_rollout_and_update", "stream")),
        ),
    ),
    "mixed": Layout(
        (GTX_1080_TI, GTX_1080_TI, *_varied(TITAN_V, 6, 0.1)),
        (
            Queue((0,), ("stream", "fp32")),
            Queue((1,), ("fp32", "notebook")),
            Queue((2,), ("stream", "fp64")),
            Queue((3,), ("notebook", "stencil")),
            Queue((4, 5), ("training", "pipeline")),
            Queue((6,), ("phases", "host_transfer")),
            Queue((7,), ("fp64", "decode")),
        ),
    ),
    "mixed-a100": Layout(
        (*_varied(RTX_8000, 3, 0.1), A100),
        (
            Queue((0,), ("stream", "fp32")),
            Queue((1,), ("fp32", "phases")),
            Queue((2,), ("notebook", "serving")),
            Queue((3,), ("training", "tensor", "decode")),
        ),
    ),
    "serving": Layout(
        _varied(H100, 4, 0.06),
        (Queue((2,), ("stream", "fp32")), Queue((3,), ("training", "notebook"))),
        served=(0, 1),
    ),
    "workstation": Layout((L40S,), (Queue((0,), ("local_model",)),)),
}


def build_node(name: str, clock: Callable[[], float], seed: int = 0, *, empty: bool = False) -> SimNode:
    if name not in NODES:
        raise InputError(f"There is no simulated node called {name!r}. Choose one of: {', '.join(NODES)}.")
    world = World(clock, Random(f"{name} {seed}").getrandbits(64))  # Each node has UUIDs of its own.
    node = world.add_node(NODES[name].specs)
    # Job ids start from the time and the seed, so that they differ between runs, which share one history,
    # and between nodes, which share one merged report.
    job_numbers = count(1001 + 10 * int(clock()) + seed % 100_000 * 10**7)
    with world.present():
        for queue in () if empty else NODES[name].queues:
            cards = [node.cards[index] for index in queue.indices]
            _keep_busy(world, cards, queue.kinds, lambda: Job(str(next(job_numbers)), JobKind.SLURM))
        if (cards := [node.cards[index] for index in NODES[name].served]) and not empty:
            requests = chat(_requests_per_s, world.random.getrandbits(64))
            world.launch(lambda job: SimServer(world, job, cards, ServedModel(), requests))
    return node


def default_servers(name: str) -> tuple[ServerTarget, ...]:
    return (SERVER_TARGET,) if NODES[name].served else ()


def _requests_per_s(age_s: float) -> float:
    return 8 - 6 * math.cos(2 * math.pi * age_s / SERVER_DAY_S)


def _keep_busy(
    world: World, cards: Sequence[SimCard], kinds: Sequence[str], new_job: Callable[[], Job]
) -> None:
    # A generator of its own keeps each queue's jobs the same, whatever is done to the clocks.
    random = Random(world.random.getrandbits(64))
    turns = count()

    def start_next() -> None:
        steps = _steps(kinds[next(turns) % len(kinds)], len(cards), world, random)
        world.start(steps, cards, new_job(), then=lambda: world.after(random.uniform(*GAP_S), start_next))

    start_next()


def _steps(kind: str, cards: int, world: World, random: Random) -> Iterable[Step]:
    """The steps of one job of this kind, on so many cards."""
    duration_s = random.uniform(*JOB_S)
    if kind in RECORDINGS:
        return looped(recording(kind), duration_s, random.random())
    if kind == "serving":
        return Serving(REQUEST, 0.55, duration_s, random.getrandbits(64)).steps(lambda: world.now_s)
    if kind == "local_model":
        load = QUESTIONS_PER_HOUR * sum(step.work_s for step in QUESTION) / 3600
        return Serving(QUESTION, load, WEEK_S, random.getrandbits(64)).steps(lambda: world.now_s)
    if kind == "phases":
        return [Step(KERNELS["stream"], 30), Step(KERNELS["fp32"], 30)] * round(duration_s / 60)
    if kind == "notebook":
        return [rest(75), Step(KERNELS["training"], 15)] * round(duration_s / 90)
    if kind == "pipeline":
        # Each stage has less work than the one before, and spins while it waits for the first.
        shares = tuple(1 - 0.3 * stage / (cards - 1) for stage in range(cards))
        return [Step(KERNELS["training"], duration_s, shares, waiting=SPIN)]
    return [Step(KERNELS[kind], duration_s)]
