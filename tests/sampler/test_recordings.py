"""The sampler on counters recorded from a real H100. With `-s`, it prints the figures that the docs give."""

from itertools import groupby

import pytest

from dvfsd.sampler.sampler import POLL_S, SLOW_POLL_S, Sampler
from dvfsd.trace.playback import play_trace
from tests.support.traces import TRACES, accepted_classes, read_rows, without

WITH_AND_WITHOUT_GPM = pytest.mark.parametrize("dropped", [(), ("gpm_",)], ids=["gpm", "coarse"])


@pytest.fixture(params=[POLL_S, SLOW_POLL_S])
def observe(request):
    """Poll a trace at this interval, seeing the latest row each time."""

    def observe(path):
        times_s = [float(row["t_s"]) for row in read_rows(path)]
        sampler, observations = None, []
        for moment, next_s in zip(play_trace(path), [*times_s[1:], times_s[-1] + 0.01], strict=True):
            sampler = sampler or Sampler(moment.gpu, lambda pid: None)
            while (now_s := len(observations) * request.param + 0.005) < next_s:
                observations.append(sampler.poll(now_s, moment.setting))
        return observations

    return observe


@pytest.mark.parametrize(("dropped", "least"), [((), 0.98), (("gpm_",), 0.95)], ids=["gpm", "coarse"])
def test_labelled_traces_get_an_accepted_class(observe, tmp_path, dropped, least):
    hits = {}
    for name, accepted in accepted_classes().items():
        observations = observe(without(name, tmp_path, *dropped))
        hits[name] = [each.work_class.value in accepted for each in observations if each.end_s >= 2]
        assert not any(each.doubt for each in observations), name
    pooled = [hit for trace in hits.values() for hit in trace]
    print(f"{sum(pooled)} of {len(pooled)} rows in {len(hits)} traces")
    assert sum(pooled) / len(pooled) >= least
    assert not [name for name, trace in hits.items() if sum(trace) / len(trace) < 0.8]


@WITH_AND_WITHOUT_GPM
def test_each_phase_is_named_within_three_seconds(observe, tmp_path, dropped):
    observations = observe(without("long_phases_gemm_copy_h2d", tmp_path, *dropped))
    runs = [
        (name.value, next(run).end_s) for name, run in groupby(observations, lambda each: each.work_class)
    ]
    assert [name for name, _ in runs] == ["unknown", *["compute", "memory", "communication"] * 2]
    delays_s = [named_s - 4 * phase for phase, (_, named_s) in enumerate(runs[1:])]
    print(f"named after at most {max(delays_s):.1f} s")
    assert all(0 <= delay_s <= 3 for delay_s in delays_s)


@WITH_AND_WITHOUT_GPM
@pytest.mark.parametrize(
    "name", ["long_phases_fast_gemm_copy", "long_llm_serving_bursty", "resnet50_train_input_starved"]
)
def test_work_that_flickers_keeps_one_class_and_raises_no_doubt(observe, tmp_path, name, dropped):
    observations = observe(without(name, tmp_path, *dropped))
    assert len({each.work_class for each in observations if each.end_s >= 3}) == 1
    assert not any(each.doubt for each in observations)


@pytest.mark.parametrize("path", sorted(TRACES.glob("long_*.csv")), ids=lambda path: path.stem)
def test_energy_is_within_one_percent_of_the_counter(observe, path):
    rows = read_rows(path)
    observations = observe(path)
    seen = [row for row in rows if float(row["t_s"]) <= observations[-1].end_s]
    counted_j = (int(seen[-1]["energy_mj"]) - int(seen[0]["energy_mj"])) / 1000
    assert sum(each.energy_j for each in observations) == pytest.approx(counted_j, rel=0.01)
