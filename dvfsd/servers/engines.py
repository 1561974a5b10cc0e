"""What each inference engine calls the few metrics that dvfsd reads.

In a step, an engine gives every running request a token. `steps` names a counter of those, which shows a long
reply's pace before it ends. A prefill worker makes only each reply's first token, and `prefill_latencies` are
what it measures. An engine that works for `patience_s` with no new latency gets full speed.
"""

from msgspec.structs import replace

from dvfsd.config.records import EngineNames, Latency

# The time per token goes by the first of these names. vLLM and SGLang both once used the second.
_PER_TOKEN = ("inter_token_latency_seconds", "time_per_output_token_seconds")
_FIRST_TOKEN = ("time_to_first_token_seconds",)

VLLM = EngineNames(
    name="vLLM",
    prefixes=("vllm:", "vllm_"),
    time_per_token=_PER_TOKEN,
    time_to_first_token=_FIRST_TOKEN,
    tokens=("generation_tokens_total",),
    # A faster clock does nothing for a request that waits for a KV transfer or a LoRA slot.
    waiting=('num_requests_waiting_by_reason{reason="capacity"}', "num_requests_waiting"),
    running=("num_requests_running",),
    times_steps=True,  # Its time per token is really per step, and a speculative step yields several tokens.
    prefill_latencies=frozenset({Latency.TIME_TO_FIRST_TOKEN}),
    how_to_add_an_edge="with vLLM's custom_histogram_buckets",
)
SGLANG = EngineNames(
    name="SGLang",
    prefixes=("sglang:", "sglang_"),
    time_per_token=_PER_TOKEN,
    time_to_first_token=_FIRST_TOKEN,
    tokens=("generation_tokens_total",),
    waiting=("num_queue_reqs",),
    running=("num_running_reqs",),
    # Series that differ only in these ranks repeat one figure, so they are not added up.
    repeating_labels=frozenset({"tp_rank", "pp_rank", "moe_ep_rank"}),
    subtotal_labels=frozenset({"priority"}),  # Its gauges give both a total and each priority's part of it.
    caveat="SGLang times no tokens of a short reply that is not streamed.",
    prefill_latencies=frozenset(),
    how_to_add_an_edge="with --bucket-time-to-first-token or --bucket-inter-token-latency",
)
LLAMA_CPP = EngineNames(
    name="llama.cpp",
    prefixes=("llamacpp:", "llamacpp_"),
    time_per_token=("tokens_predicted_seconds_total / tokens_predicted_total",),
    tokens=("tokens_predicted_total",),
    waiting=("requests_deferred",),
    running=("requests_processing",),
    steps=("n_decode_total",),
    digits=6,  # It rounds its metrics to this many significant digits.
    sleeps=True,  # It can unload its model when idle, and a scrape would keep it awake.
)
TENSORRT_LLM = EngineNames(
    name="TensorRT-LLM",
    prefixes=("trtllm_", "trtllm:"),
    time_per_token=("time_per_output_token_seconds",),
    time_to_first_token=_FIRST_TOKEN,
    tokens=("generation_tokens_total",),
    waiting=("num_requests_waiting",),
    running=("num_requests_running",),
    patience_s=10.0,  # Most replies end within this.
    caveat="It times a request only when that ends.",
)
# Early versions of TensorRT-LLM serve these names too.
NIM = replace(TENSORRT_LLM, name="NIM", prefixes=("",), time_per_token=_PER_TOKEN)
RAY_SERVE = replace(
    VLLM,
    name="vLLM on Ray Serve",
    prefixes=("ray_vllm:", "ray_vllm_"),
    patience_s=15.0,  # By default, Ray publishes its workers' metrics every 10 s.
)
# Dynamo's workers serve the names of the engine inside them.
DYNAMO = EngineNames(
    name="Dynamo",
    prefixes=("dynamo_frontend_",),
    time_per_token=("inter_token_latency_seconds",),
    time_to_first_token=_FIRST_TOKEN,
    tokens=("output_tokens_total", "output_sequence_tokens_sum"),
    # Its `queued_requests` is no queue to act on, since it counts the requests in prefill on every worker.
    running=("active_requests", "inflight_requests"),
)
TGI = EngineNames(
    name="TGI",
    prefixes=("tgi_",),
    time_per_token=("request_mean_time_per_token_duration",),
    tokens=("request_generated_tokens_sum",),
    waiting=("queue_size",),
    running=("batch_current_size",),
    steps=('batch_inference_count{method="decode"}',),
)

ENGINES = (VLLM, SGLANG, LLAMA_CPP, TENSORRT_LLM, RAY_SERVE, DYNAMO, TGI, NIM)

HOW_TO_ENABLE = (
    "Check the url: TensorRT-LLM's path is /prometheus/metrics, and NIM's is /v1/metrics. Start vLLM without "
    "--disable-log-stats, SGLang with --enable-metrics, llama.cpp with --metrics, or TensorRT-LLM with "
    "return_perf_metrics."
)
