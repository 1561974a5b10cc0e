"""A model of continuous batching, scheduled as vLLM does it.

Each step gives one token to every request that is decoding, and spends what is left of its token budget on
prompts, oldest first. A run of like steps is taken at once, so the cost is per request and not per token.

Prefill is the work on a request's prompt, and decode is the making of its reply, a token at a time. A speed
is a share of full speed.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct

from dvfsd.config.records import Latency


class Request(NamedTuple):
    arrival_s: float
    prompt_tokens: int
    output_tokens: int


class Batching(Struct, frozen=True):
    """One model on one kind of card. The times are those at full speed."""

    weights_s: float  # The time to read the weights, which every step does once.
    request_s: float  # Added to a step by each request that is decoding.
    prompt_token_s: float
    max_batch: int
    step_tokens: int
    # If set, this many clients each send a request as soon as their last is answered. `arrival_s` is ignored.
    clients: int | None = None

    def step_work_s(self, batch: int, prompt_tokens: int) -> tuple[float, float]:
        """A step's decode work and its prefill work. A long prompt overlaps the reading of the weights."""
        prefill_s = prompt_tokens * self.prompt_token_s
        return math.hypot(self.weights_s, prefill_s) - prefill_s + batch * self.request_s, prefill_s


# Told of tokens as they come: the latency that they count towards, the time now, its value, and their number.
Witness = Callable[[Latency, float, float, int], None]


class Batcher:
    def __init__(self, batching: Batching, requests: Iterable[Request], witness: Witness) -> None:
        self.now_s = 0.0
        self.waiting: deque[Request] = deque()
        self._batching = batching
        self._witness = witness
        self._requests = iter(requests)
        self._next = next(self._requests, None)
        self._prefilling: Request | None = None
        self._prompt_left = 0
        self._steps = 0
        self._last_steps: list[int] = []  # A heap, with the step at which each decoding request will end.

    @property
    def running(self) -> int:
        return len(self._last_steps) + (self._prefilling is not None)

    @property
    def finished(self) -> bool:
        return not (self._next or self.waiting or self._prefilling or self._last_steps)

    def run(self, until_s: float, decode_speed: float, prefill_speed: float) -> tuple[float, float]:
        """Run to the end of the step that passes this time. Returns the time in decode and in prefill."""
        decode_s = prefill_s = 0.0
        while self.now_s < until_s:
            change_s = min(until_s, self._admit())
            batch = len(self._last_steps)
            prompt_tokens, prefilled = self._schedule_prompts(batch)
            if not batch and not prompt_tokens:
                self.now_s = change_s
                continue
            decode_work_s, prefill_work_s = self._batching.step_work_s(batch, prompt_tokens)
            step_s = decode_work_s / decode_speed + prefill_work_s / prefill_speed
            steps = 1
            # Steps with no prompt are all alike, until a request ends or arrives or the time is up.
            if not prompt_tokens:
                steps = min(self._last_steps[0] - self._steps, math.ceil((change_s - self.now_s) / step_s))
            decode_s += steps * decode_work_s / decode_speed
            prefill_s += prefill_work_s / prefill_speed
            self._take_steps(steps, step_s, prefilled)
        return decode_s, prefill_s

    def _admit(self) -> float:
        """Queue the requests that have been sent. Returns when the next is due, if that is known."""
        if clients := self._batching.clients:
            while self._next and self.running + len(self.waiting) < clients:
                self.waiting.append(self._next._replace(arrival_s=self.now_s))
                self._next = next(self._requests, None)
            return math.inf
        while self._next and self._next.arrival_s <= self.now_s:
            self.waiting.append(self._next)
            self._next = next(self._requests, None)
        return self._next.arrival_s if self._next else math.inf

    def _schedule_prompts(self, batch: int) -> tuple[int, list[Request]]:
        """The prompt tokens of the next step, and the requests whose prompts it completes."""
        room = budget = self._batching.step_tokens - batch
        prefilled: list[Request] = []
        while room > 0:
            if self._prefilling is None:
                if not self.waiting or batch + len(prefilled) >= self._batching.max_batch:
                    break
                self._prefilling = self.waiting.popleft()
                self._prompt_left = self._prefilling.prompt_tokens
            chunk = min(room, self._prompt_left)
            room, self._prompt_left = room - chunk, self._prompt_left - chunk
            if not self._prompt_left:
                prefilled.append(self._prefilling)
                self._prefilling = None
        return budget - room, prefilled

    def _take_steps(self, steps: int, step_s: float, prefilled: Iterable[Request]) -> None:
        self.now_s += steps * step_s
        self._steps += steps
        if self._last_steps:
            self._witness(Latency.TIME_PER_TOKEN, self.now_s, step_s, steps * len(self._last_steps))
        for request in prefilled:
            self._witness(Latency.TIME_TO_FIRST_TOKEN, self.now_s, self.now_s - request.arrival_s, 1)
            heapq.heappush(self._last_steps, self._steps + request.output_tokens - 1)
        while self._last_steps and self._last_steps[0] <= self._steps:
            heapq.heappop(self._last_steps)
