from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dvfsd.config.records import Latency, Percentile, Server, SlowdownOf
from dvfsd.config.schema import Jobs
from dvfsd.jobs.choice import Choice, grant
from dvfsd.jobs.kubernetes.pods import COMPLETION_INDEX, pod_request
from tests.support.jobs import pod_document

TARGET = {"time-per-token": "25ms", "metrics-port": "8000"}
JOB = {"job-name": "train"}
RAY, VOLCANO = {"ray.io/cluster": "train"}, {"volcano.sh/job-name": "train"}
JOB_SET = {"jobset.sigs.k8s.io/jobset-name": "train"}
PYTORCH = {"training.kubeflow.org/job-name": "train"}
LEADER = {"leaderworkerset.sigs.k8s.io/name": "train", "leaderworkerset.sigs.k8s.io/group-index": "0"}


def choice(annotations, **parts):
    return pod_request(pod_document("a", annotations, **parts)).choice


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, Choice()),
        ({"tune": "Off"}, Choice(tune=False)),
        ({"tune": "true\n"}, Choice(tune=True)),
        ({"slowdown-budget": "10 %"}, Choice(tune=True, slowdown_budget=0.1)),
        ({"tune": "off", "slowdown-budget": "0.1"}, Choice(tune=False, slowdown_budget=0.1)),
        ({"latency-sensitive": "yes"}, Choice(latency_sensitive=True)),
        ({"slowdown-of": "Run_Time"}, Choice(tune=True, slowdown_of=SlowdownOf.RUN_TIME)),
    ],
)
def test_annotations_make_the_choice(annotations, expected):
    assert choice(annotations) == expected


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"slowdown-budget": "5"}, "is ambiguous"),
        ({"slowdown-budget": "5" * 250_000}, "longer than 200"),
        ({"slowdown_budget": "5%"}, "Did you mean 'slowdown-budget'?"),
        ({"slowdown-of": "runtime"}, "Did you mean 'run_time'?"),
        ({"time-per-token": "25ms"}, "they need dvfsd/metrics-port"),
        (TARGET | {"metrics-port": "http"}, "is not a number"),
        (TARGET | {"metrics-path": "metrics"}, "is not a path"),
        (TARGET | {"time-to-first-token": "500"}, "is not a latency"),
        (TARGET | {"time-to-first-token": "p100: 1s"}, "neither mean nor a percentile"),
        (TARGET | {"time-to-first-token": "p0.99: 1s"}, "Write p99 for the quantile 0.99"),
        (TARGET | {"time-to-first-token": "p99 1s"}, "needs a colon"),
        (TARGET | {"time-to-first-token": "p99: 1s p95: 500ms"}, "a comma between"),
        (TARGET | {"time-to-first-token": "p99: 1s, p99.0: 2s"}, "repeats a key"),
        (TARGET | {"time-to-first-token": ",".join(f"p9{n}: 1s" for n in range(6))}, "limit of 5"),
    ],
)
def test_a_bad_annotation_is_named_and_the_others_count(bad, cause):
    found = choice({"tune": "off", **bad})
    [warning] = found.warnings
    assert cause in warning
    assert (found.tune, found.slowdown_budget, found.server) == (False, None, None)


def test_thousands_of_unknown_annotations_make_a_short_warning():
    assert len("".join(choice({f"key-{number}": "" for number in range(5000)}).warnings)) < 1000


@pytest.mark.parametrize(("address", "host"), [("192.0.2.7", "192.0.2.7"), ("2001:db8::7", "[2001:db8::7]")])
def test_targets_are_for_a_page_at_the_pods_own_address(address, host):
    annotations = TARGET | {"time-to-first-token": "1s", "metrics-path": "/v1/metrics"}
    targets_s = {Latency.TIME_PER_TOKEN: 0.025, Latency.TIME_TO_FIRST_TOKEN: 1.0}
    found = choice(annotations, status={"phase": "Running", "podIP": address})
    assert found == Choice(
        True,
        slowdown_of=SlowdownOf.BUSY_TIME,
        server=Server(f"http://{host}:8000/v1/metrics", targets_s, job_id="pod-a", name="pod-a"),
    )


@pytest.mark.parametrize("text", ["{mean: 25ms, p99.9: 1s}", "mean=25ms,P99.9=1 s"])
def test_a_target_may_be_for_a_percentile(text):
    server = choice(TARGET | {"time-per-token": text}).server
    assert server.targets_s == {Latency.TIME_PER_TOKEN: 0.025}
    assert server.percentiles == (Percentile(Latency.TIME_PER_TOKEN, 99.9, 1.0),)


@given(st.text("80:@/.?#\\ \na"), st.text("80:@/.?#\\ \na"), st.booleans())
def test_no_port_or_path_names_another_host(port, path, in_port):
    server = choice(TARGET | ({"metrics-port": port} if in_port else {"metrics-path": path})).server
    assert server is None or urlsplit(server.url).netloc.partition(":")[0] == "192.0.2.7"
    assert server is None or in_port or urlsplit(server.url).port == 8000


@pytest.mark.parametrize("status", [{}, {"phase": "Running"}, {"phase": "Succeeded", "podIP": "192.0.2.7"}])
def test_a_pod_without_an_address_of_its_own_now_is_not_scraped(status):
    assert choice(TARGET, status=status) == Choice(tune=True, slowdown_of=SlowdownOf.BUSY_TIME)


def test_a_pod_on_the_hosts_network_cannot_name_the_hosts_ports():
    found = choice(TARGET, spec={"hostNetwork": True})
    assert found.server is None
    assert "hostNetwork" in found.warnings[0]


def test_the_operator_can_forbid_targets():
    assert grant(choice(TARGET), Jobs()).server
    granted = grant(choice(TARGET), Jobs(allow_latency_targets=False))
    assert granted.server is None
    assert "jobs.allow_latency_targets" in granted.warnings[0]


def test_a_target_is_no_way_round_a_ban_on_opting_out():
    assert grant(choice(TARGET), Jobs(allow_opt_out=False)).server is None
    assert grant(choice(TARGET), Jobs(allow_opt_out=False, allow_latency_targets=True)).server


def test_the_pods_of_one_run_share_a_group_that_no_other_run_has():
    runs = [JOB, JOB_SET, PYTORCH, LEADER, LEADER | {"leaderworkerset.sigs.k8s.io/group-index": "1"}]
    runs += [RAY, VOLCANO]
    groups = [
        {pod_request(pod_document(name, labels=labels, namespace=namespace)).group for name in "ab"}
        for labels in runs
        for namespace in ("one", "two")
    ]
    assert all(len(group) == 1 for group in groups)
    assert len(set.union(*groups) - {""}) == len(groups)


def test_the_jobs_of_a_job_set_are_one_run():
    first, second = (pod_request(pod_document(labels=JOB_SET | {"job-name": name})) for name in "ab")
    assert first.group == second.group


@pytest.mark.parametrize(
    ("labels", "indexed", "spans_nodes"),
    [({}, False, False), (JOB, False, False), (JOB, True, True), (PYTORCH, False, True), (RAY, False, True)],
)
def test_only_ranks_may_wait_for_other_nodes(labels, indexed, spans_nodes):
    document = pod_document(labels=labels)
    document["metadata"]["annotations"] = {COMPLETION_INDEX: "0"} if indexed else {}
    assert pod_request(document).spans_nodes is spans_nodes
