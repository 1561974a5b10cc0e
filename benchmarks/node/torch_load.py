"""Runs the PyTorch work that each line of stdin names, and answers with the last work's batches a second."""

import select
import sys
import time

import torch

from benchmarks.node import torch_jobs

GIB = 1 << 30


def build_batches():
    """Each batch but training takes about 20 ms on an H100, so that a switch is prompt."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    product = torch.empty_like(matrix)
    source = torch.rand(GIB // 4, device="cuda")
    target = torch.empty_like(source)
    pinned = torch.zeros(GIB // 4, pin_memory=True)
    tiny = torch.zeros(8, device="cuda")
    return {
        "compute": (12, lambda: torch.matmul(matrix, matrix, out=product)),
        "memory": (25, lambda: torch.mul(source, 2.0, out=target)),
        "pcie": (1, lambda: target.copy_(pinned, non_blocking=True)),
        "launches": (4000, lambda: tiny.add_(1.0)),
        "training": (1, torch_jobs.training()),
        "serving": (1, torch_jobs.serving()),
    }


def run_batch(repeats, step):
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()


def main():
    batches = build_batches()
    for batch in batches.values():
        run_batch(*batch)
    rate = 0.0
    while name := sys.stdin.readline().strip():
        print(rate, flush=True)
        count, start_s = 0, time.monotonic()
        while name != "idle" and not select.select([sys.stdin], [], [], 0)[0]:
            run_batch(*batches[name])
            count += 1
        rate = count / (time.monotonic() - start_s) if count else 0.0


if __name__ == "__main__":
    main()
