"""The model against a live vLLM: Qwen2.5 14B on one A100, at six loads and four clocks.

The model is built from single steps on that card, as the H100's is, and sees nothing of the live server's
figures. Those do not give the requests' lengths or spacing, so the steady trace stands in for them.
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.savings.tables import Table
from benchmarks.servers.inputs import DURATION_S, STEADY_TRACE, curve, read_rows, replayed, trace
from benchmarks.servers.runs import held
from dvfsd.config.records import Latency
from dvfsd.sim.batching import Batching
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.server import ServedModel
from dvfsd.sim.specs import A100
from testbed.figures import percent

SETUP = "qwen2.5-14b-tp1pp1/"
COLUMNS = {"Time per token": "itl_s", "Time to first token": "ttft_s", "Power": "node_gpu_power_w"}
STEP_TOKENS = 512  # The largest step that was measured.


def a100_model(sweeps: Path) -> ServedModel:
    steps = defaultdict(list)
    for row in read_rows(sweeps / "a100-vllm-steps.csv"):
        steps[row["workload"].removeprefix(SETUP)].append(row)
    # With 32 requests, that context is about the trace's for each.
    one, many, full = steps["decode/b1/ctx2048"], steps["decode/b32/ctx40000"], steps["mixed/b512/ctx40000"]
    one_s, many_s, full_s = (
        float(max(rows, key=lambda row: float(row["sm_mhz"]))["time_s"]) for rows in (one, many, full)
    )
    batching = Batching(
        weights_s=one_s,
        request_s=(many_s - one_s) / 31,
        prompt_token_s=(full_s**2 - one_s**2) ** 0.5 / STEP_TOKENS,
        max_batch=128,
        step_tokens=STEP_TOKENS,
    )
    decode, prefill = (KERNELS[name].at(A100, A100.boost_mhz) for name in ("decode", "tensor"))
    return ServedModel(batching, curve([one, many], "time_s", decode), curve([full], "time_s", prefill))


def model_check(sweeps: Path, serving: Path) -> Table:
    model, requests = a100_model(sweeps), trace(serving / STEADY_TRACE)
    tokens_per_s = sum(each.prompt_tokens for each in requests) / requests[-1].arrival_s
    ratios = {}  # Of the model's figure to the measured one, by load and clock.
    for row in read_rows(sweeps / "a100-vllm-serving.csv"):
        if row["workload"].startswith(SETUP):
            load, mhz = float(row["prompt_tokens_per_s"]), int(row["sm_mhz"])
            outcome = held(model, [replayed(requests, load / tokens_per_s)], mhz, spec=A100)
            modelled = (*(outcome.latencies[each].mean_s for each in Latency), outcome.energy_j / DURATION_S)
            ratios[load, mhz] = [
                own / float(row[key]) for own, key in zip(modelled, COLUMNS.values(), strict=True)
            ]
    top_mhz, rows = max(mhz for _, mhz in ratios), []
    for place, name in enumerate(COLUMNS):
        errors = [each[place] - 1 for each in ratios.values()]
        of_change = [
            abs(each[place] / ratios[load, top_mhz][place] - 1)
            for (load, mhz), each in ratios.items()
            if mhz < top_mhz
        ]
        rows.append(
            {
                "Figure": name,
                "Mean error": percent(fmean(map(abs, errors))),
                "Bias": percent(fmean(errors)),
                "Worst": percent(max(errors, key=abs)),
                "Mean error of its ratio to that at the top clock": percent(fmean(of_change)),
            }
        )
    return Table(
        "The model against a live vLLM", f"{len(ratios)} points measured on an A100 by others.", rows
    )
