"""Work that changes on one GPU: phases, requests, pauses, and a card that throttles."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from statistics import quantiles

from msgspec.structs import replace

from dvfsd.gpu.records import Counter
from dvfsd.sim.jobs import Serving, Step, rest
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import REQUEST
from dvfsd.sim.specs import H100, V100, CardSpec
from dvfsd.sim.work import Work
from dvfsd.sim.world import SETTING_DELAY_S
from testbed.figures import (
    POINT,
    TARGET_BUDGET,
    Figure,
    Row,
    at_least,
    at_most,
    counters,
    holds,
    percent,
    points,
)
from testbed.harness import JOB_S, Outcome, control, held, safe_mhz, steady, tuned
from testbed.scenarios.steady import REPORTING_ERROR, score

LONG_PHASE_S = 15.0  # From here on, following the phases must beat the single safe clock.
WAKE_S = 0.5
PROMPT_REFRESH_S = 0.2  # The target for waking holds on a card that refreshes utilization this often.
PAUSE_S, BURST_S, PAUSES = (20.0, 40.0), 5.0, 8
THROTTLED = {
    "H100 at its power limit, Tensor Cores": (H100, "tensor"),
    "H100 limited to 450 W, training": (replace(H100, limit_w=450), "training"),
    "V100 limited to 200 W, FP32": (replace(V100, limit_w=200), "fp32"),
    "V100 with poor cooling, Tensor Cores": (replace(V100, full_load_rise_c=75), "tensor"),
    "H100 with poor cooling, training": (replace(H100, full_load_rise_c=80), "training"),
}


def phases_case(name: str, spec: CardSpec, pair: Sequence[Work], phase_s: float, seed: int) -> Row:
    def script(_now: object) -> list[Step]:
        return [Step(work, phase_s) for work in pair] * round(JOB_S / (2 * phase_s))

    uncapped = held([spec], script)
    safe_saving = held([spec], script, [safe_mhz(spec, TARGET_BUDGET)]).saving(uncapped)
    run = tuned([spec], script, control(), f"{seed} {name} {phase_s}")
    saving = run.saving(uncapped)
    beats = Figure(percent(saving), "more than the safe clock", saving > safe_saving)
    return {
        "Work": name,
        "Counters": counters(Counter.GPM in spec.counters),
        "Phase": f"{phase_s:g} s",
        "Slowdown": at_most(run.slowdown(uncapped), TARGET_BUDGET + POINT),
        "Saving": beats if phase_s >= LONG_PHASE_S else beats.text,
        "Safe clock": percent(safe_saving),
        "Reported": percent(run.reported_saving),
        "Changes a minute": f"{len(run.cards[0].caps) * 60 / run.time_s:.1f}",
    }


def serving_case(spec: CardSpec, load: float, latency_sensitive: bool, seed: int) -> Row:
    plain, server = (Serving(REQUEST, load, JOB_S, seed) for _ in range(2))
    uncapped = held([spec], plain.steps)
    run = tuned([spec], server.steps, control(latency_sensitive=latency_sensitive), f"{seed} {load}")
    before_s, after_s = (
        quantiles(each.latencies_s, n=100, method="inclusive")[-1] for each in (plain, server)
    )
    return {
        "Card": spec.name,
        "Load": percent(load),
        "`latency_sensitive`": str(latency_sensitive).lower(),
        "Extra busy time": at_most(run.cards[0].busy_s / uncapped.cards[0].busy_s - 1, TARGET_BUDGET),
        "p99 latency": f"{after_s:.2f} s",
        "Untuned p99": f"{before_s:.2f} s",
        "Saving": percent(run.saving(uncapped)),
        "Reported": percent(run.reported_saving),
    }


def _cap_at(run: Outcome, time_s: float) -> int | None:
    return next((cap for written_s, cap in reversed(run.cards[0].caps) if written_s <= time_s), None)


def idle_case(spec: CardSpec, seed: int) -> Row:
    wakes_s: list[float] = []

    def script(now: Callable[[], float]) -> Iterator[Step]:
        random = Random(seed)
        wakes_s.clear()
        for _ in range(PAUSES):
            yield rest(random.uniform(*PAUSE_S))
            wakes_s.append(now())
            yield Step(KERNELS["fp32"], BURST_S)

    uncapped = held([spec], script)
    run = tuned([spec], script, control(), f"{seed} idle")
    released_s = [written_s + SETTING_DELAY_S for written_s, cap in run.cards[0].caps if cap is None]
    capped = [wake_s for wake_s in wakes_s if _cap_at(run, wake_s)]
    delays_s = [
        min((time_s - wake_s for time_s in released_s if time_s > wake_s), default=JOB_S) for wake_s in capped
    ]
    slowest = at_most(max(delays_s, default=0.0), WAKE_S, "{:.2f} s".format)
    return {
        "Card": spec.name,
        "Utilization refreshes every": f"{spec.refresh_s:g} s",
        "Pauses that end capped": at_least(len(capped), PAUSES, str),
        "Slowest return to full speed": slowest if spec.refresh_s <= PROMPT_REFRESH_S else slowest.text,
        "Extra busy time": at_most(run.cards[0].busy_s / uncapped.cards[0].busy_s - 1, TARGET_BUDGET + POINT),
        "Saving": percent(run.saving(uncapped)),
        "Reported": percent(run.reported_saving),
    }


def throttled_case(name: str, seed: int) -> Row:
    spec, kernel = THROTTLED[name]
    run = tuned([spec], steady(KERNELS[kernel]), control(), f"{seed} {name}")
    result = score(name, spec, KERNELS[kernel], run, TARGET_BUDGET)
    return {
        "Case": name,
        "Slowdown": at_most(result.slowdown, TARGET_BUDGET + POINT),
        "Reported slowdown": percent(run.cards[0].reported.slowdown),
        "Saving": percent(result.saving),
        "Best": percent(result.best),
        "The cap bites": holds(result.slowdown > POINT),
        "Reporting error": at_most(
            result.reporting_error, REPORTING_ERROR[Counter.GPM in spec.counters], points
        ),
    }
