"""python -m benchmarks.node.torch_held_out NAME: run one of the jobs that the policy was not tuned on.

Each function builds a job with random weights and gives its next step. The job says "ready" once it is warm.
"""

import sys
import time
from itertools import count
from queue import Queue
from random import Random
from threading import Thread

import torch
from torch import nn

from benchmarks.node.torch_jobs import ON_GPU, Block, serving


def sample_images():
    """Thirty denoising passes through convolutions, and then the host takes the pictures and saves them."""
    layers = (
        (nn.GroupNorm(32, 384, **ON_GPU), nn.SiLU(), nn.Conv2d(384, 384, 3, padding=1, **ON_GPU))
        for _ in range(24)
    )
    model = nn.Sequential(*(each for layer in layers for each in layer))

    @torch.no_grad()
    def step():
        images = torch.randn(32, 384, 64, 64, **ON_GPU)
        for _ in range(30):
            images = images - 0.03 * model(images)
        images[:, :3].cpu()
        time.sleep(0.15)

    return step


def train_recommender():
    """Lookups in large tables, with sparse updates, before a small dense model."""
    tables = nn.ModuleList(nn.EmbeddingBag(4_000_000, 128, sparse=True, device="cuda") for _ in range(8))
    dense = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024), nn.Linear(1024, 1)).cuda()
    optimizer = torch.optim.SGD([*tables.parameters(), *dense.parameters()], lr=1e-4)

    def step():
        features = [table(torch.randint(4_000_000, (65536, 16), device="cuda")) for table in tables]
        with torch.autocast("cuda"):
            dense(torch.cat(features, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def train_and_evaluate():
    """A vision transformer's shape. Now and then it evaluates, which takes no gradients."""
    model, steps = nn.Sequential(*(Block(768) for _ in range(12))), count()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        is_training = next(steps) % 250 < 150
        with torch.set_grad_enabled(is_training):
            loss = model(torch.randn(512, 196, 768, **ON_GPU)).square().mean()
        if is_training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def move_particles():
    """FP32 forces within cells, and then a sort of the particles into their new cells."""
    places = torch.rand(8192, 256, 3, device="cuda")

    def step():
        for _ in range(6):
            weights = torch.cdist(places, places).add_(0.05).pow_(-3)
            places.add_(1e-7 * (weights @ places - weights.sum(2, keepdim=True) * places))
        torch.rand(1 << 27, device="cuda").sort()

    return step


def search_vectors():
    """Batches of uneven size against a large index. The host prepares each batch while the GPU waits."""
    index, random = torch.randn(8_000_000, 512, **ON_GPU), Random(0)

    def step():
        queries = torch.randn(32 * random.randint(1, 16), 512, **ON_GPU)
        (queries @ index.T).topk(50).indices.cpu()
        time.sleep(random.uniform(0.005, 0.06))

    return step


def train_recurrent():
    """Many small kernels, one for each token. The host prepares each batch while the GPU waits."""
    model = nn.LSTM(1024, 2048, 3, device="cuda", dtype=torch.float16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        model(torch.randn(128, 256, 1024, device="cuda", dtype=torch.float16))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        time.sleep(0.04)

    return step


def train_on_mixed_lengths():
    """Runs of batches with one length. The optimizer takes most of a short batch's time."""
    model, random = nn.Sequential(*(Block(2048) for _ in range(20))), Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        length = 64 << random.randint(0, 5)
        for _ in range(random.randint(2, 12)):
            model(torch.randn(8, length, 2048, **ON_GPU)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def generate_and_judge():
    """A language model writes answers of uneven length, and a smaller one reads and scores them."""
    generate, judge, random = serving(depth=24), nn.Sequential(*(Block(2048) for _ in range(24))), Random(0)

    @torch.no_grad()
    def step():
        for _ in range(random.randint(50, 500)):
            generate()
        for _ in range(random.randint(2, 24)):
            judge(torch.randn(16, 1024, 2048, **ON_GPU))

    return step


def transform_and_factor():
    """Fourier transforms of a large grid, and then a dense FP64 system of uneven size."""
    grid, random = torch.randn(640, 640, 640, device="cuda"), Random(0)

    def step():
        for _ in range(random.randint(50, 500)):
            torch.fft.irfftn(torch.fft.rfftn(grid).mul_(0.99))
        matrix = torch.randn(2 * [4096 * random.randint(3, 6)], device="cuda", dtype=torch.float64)
        torch.linalg.lu_factor(matrix @ matrix.T)

    return step


def filter_and_embed():
    """Each shard of a data set is sorted to find its duplicates, and an encoder then embeds the rest."""
    encoder, random = nn.Sequential(*(Block(1024) for _ in range(24))), Random(0)

    @torch.no_grad()
    def step():
        for _ in range(random.randint(5, 80)):
            torch.randint(1 << 40, (1 << 27,), device="cuda").sort()
        for _ in range(random.randint(2, 30)):
            encoder(torch.randn(128, 256, 1024, **ON_GPU))

    return step


def train_with_accumulation():
    """The gradients of several batches add up before each step of the optimizer."""
    model = nn.Sequential(*(Block(2048) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        for _ in range(6):
            model(torch.randn(8, 2048, 2048, **ON_GPU)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def answer_now_and_then():
    """A language model answers one request at a time, with long pauses between them."""
    generate, random = serving(depth=20), Random(0)

    def step():
        for _ in range(random.randint(30, 400)):
            generate()
        torch.cuda.synchronize()
        time.sleep(random.expovariate(1 / 1.5))

    return step


def transcribe_uploads():
    """An encoder reads recordings of uneven length as they come in."""
    encoder, random = nn.Sequential(*(Block(1280) for _ in range(32))), Random(0)

    @torch.no_grad()
    def step():
        for _ in range(random.randint(4, 50)):
            encoder(torch.randn(8, 1500, 1280, **ON_GPU))
        torch.cuda.synchronize()
        time.sleep(random.uniform(0.2, 2.5))

    return step


def _loader(mean_s):
    """A thread that has a batch ready about this often. The function that it gives waits for the next."""
    batches, random = Queue(4), Random(0)

    def load():
        while True:
            time.sleep(mean_s * random.uniform(0.7, 1.3))
            batches.put(None)

    Thread(target=load, daemon=True).start()
    return batches.get


def tune_behind_a_loader():
    """A small transformer trains on one batch while the host prepares the next, which takes longer."""
    model, wait = nn.Sequential(*(Block(1024) for _ in range(12))), _loader(0.13)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        wait()
        model(torch.randn(32, 768, 1024, **ON_GPU)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def denoise_behind_a_decoder():
    """A shallow network filters frames of a video while the host decodes the next ones."""
    layers = ((nn.Conv2d(32, 32, 3, padding=1, **ON_GPU), nn.ReLU()) for _ in range(6))
    model, wait = nn.Sequential(*(each for layer in layers for each in layer)), _loader(0.07)

    @torch.no_grad()
    def step():
        wait()
        model(torch.randn(8, 32, 1080, 1920, **ON_GPU)).mean()

    return step


def scan_columns():
    """Filters and sums over the columns of a large table, at nearly the DRAM's full rate."""
    price, quantity, discount = torch.rand(3, 1 << 29, device="cuda")

    def step():
        (price * quantity * (1 - discount) * (discount < 0.5)).sum()

    return step


def relax_small_grids():
    """A graph of small kernels keeps the card busy, but hardly loads it."""
    grid = torch.rand(96, 1 << 15, device="cuda")

    def relax():
        for _ in range(100):
            grid.copy_((grid.roll(1, 1) + grid.roll(-1, 1)).mul_(0.5).cumsum(1).sin_())

    relax()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        relax()

    def step():
        graph.replay()

    step.relax = relax  # The graph reads its tensors, but holds no reference to them.
    return step


def diffuse_then_fit():
    """A stencil runs for some seconds, and a network is then fitted to its result for about as long."""
    grid, random = torch.rand(16384, 16384, device="cuda"), Random(0)
    model = nn.Sequential(*(Block(4096) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def steps():
        while True:
            for _ in range(random.randint(1000, 3000)):
                grid[1:-1, 1:-1] = (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2]) / 4
                yield
            for _ in range(random.randint(30, 90)):
                model(torch.randn(8, 2048, 4096, **ON_GPU)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                yield

    return steps().__next__


if __name__ == "__main__":
    next_step = globals()[sys.argv[1]]()
    for number in count():
        next_step()
        torch.cuda.synchronize()
        if number == 2:
            print("ready", flush=True)
