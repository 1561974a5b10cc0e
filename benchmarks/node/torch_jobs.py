"""A training job and a chat server, on transformers with random weights. Each gives its next step."""

from random import Random

import torch
from torch import nn
from torch.nn.functional import gelu, scaled_dot_product_attention

HEAD = 128
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}
SEQUENCES, CONTEXT = 16, 1024
ARRIVALS_A_STEP = 0.04  # About four requests a second on an H100.


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, **ON_GPU)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(inputs * width, outputs * width, bias=False, **ON_GPU)
            for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1))
        )

    def forward(self, x, cache=None):
        query, *keys_and_values = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        seen = scaled_dot_product_attention(query, *(cache or keys_and_values), is_causal=not cache)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.norm(x))))


def training(width=2048, depth=20):
    """A billion weights."""
    model = nn.Sequential(*(Block(width) for _ in range(depth)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        model(torch.randn(SEQUENCES, CONTEXT, width, **ON_GPU)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@torch.no_grad()
def serving(width=4096, depth=32):
    """Six billion weights. Each step decodes a token for every sequence, and now and then reads a prompt."""
    model, random = nn.Sequential(*(Block(width) for _ in range(depth))), Random(0)
    caches = [list(torch.randn(2, SEQUENCES, width // HEAD, CONTEXT, HEAD, **ON_GPU)) for _ in model]
    tokens = torch.randn(SEQUENCES, 1, width, **ON_GPU)

    def decode():
        x = tokens
        for block, cache in zip(model, caches, strict=True):
            x = block(x, cache)

    decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        decode()

    @torch.no_grad()
    def step():
        if random.random() < ARRIVALS_A_STEP:
            model(torch.randn(1, 128 * random.randint(1, 24), width, **ON_GPU))
        graph.replay()

    step.decode = decode  # The graph reads its tensors, but holds no reference to them.
    return step
