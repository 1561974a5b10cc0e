"""What each inference engine calls the few metrics that dvfsd reads."""

from collections.abc import Mapping

from msgspec import Struct

from dvfsd.records import Latency


class EngineNames(Struct, frozen=True):
    """Names are without the prefix, which a page joins to them with a colon or an underscore."""

    title: str
    prefix: str
    how_to_enable: str
    tokens: str  # A counter of generated tokens.
    waiting: str  # A gauge of queued requests.
    # The counters of seconds and of what took them. Some versions serve two pairs, so the first found counts.
    latencies: Mapping[Latency, tuple[tuple[str, str], ...]]
    # Series that differ only in these labels repeat one figure, or part of it, and must not be added up.
    repeating_labels: frozenset[str] = frozenset()

    @property
    def names(self) -> set[str]:
        timed = {name for pairs in self.latencies.values() for pair in pairs for name in pair}
        return {self.tokens, self.waiting, *timed}


def _histograms(*names: str) -> tuple[tuple[str, str], ...]:
    return tuple((f"{name}_sum", f"{name}_count") for name in names)


# vLLM and SGLang share these, and both once used the second name for the time per token.
_HISTOGRAMS = {
    Latency.TIME_PER_TOKEN: _histograms("inter_token_latency_seconds", "time_per_output_token_seconds"),
    Latency.TIME_TO_FIRST_TOKEN: _histograms("time_to_first_token_seconds"),
}

ENGINES = (
    EngineNames(
        title="vLLM",
        prefix="vllm",
        how_to_enable="without --disable-log-stats",
        tokens="generation_tokens_total",
        waiting="num_requests_waiting",
        latencies=_HISTOGRAMS,
    ),
    EngineNames(
        title="SGLang",
        prefix="sglang",
        how_to_enable="with --enable-metrics",
        tokens="generation_tokens_total",
        waiting="num_queue_reqs",
        latencies=_HISTOGRAMS,
        repeating_labels=frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "priority"}),
    ),
    EngineNames(
        title="llama.cpp",
        prefix="llamacpp",
        how_to_enable="with --metrics",
        tokens="tokens_predicted_total",
        waiting="requests_deferred",
        latencies={Latency.TIME_PER_TOKEN: (("tokens_predicted_seconds_total", "tokens_predicted_total"),)},
    ),
)

HOW_TO_ENABLE = "Check the url, and start {}.".format(
    ", or ".join(f"{engine.title} {engine.how_to_enable}" for engine in ENGINES)
)
