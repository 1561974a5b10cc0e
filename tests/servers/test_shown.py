"""What `status`, the metrics and `doctor` say of a server."""

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from dvfsd.cli import status_text
from dvfsd.cli.main import build_app
from dvfsd.config.records import Latency, Percentile
from dvfsd.config.schema import ServerTarget
from dvfsd.daemon.control.status import node_status
from dvfsd.exporter.metrics import render
from dvfsd.jobs.records import Job, JobKind
from dvfsd.policy.records import TailSnapshot
from dvfsd.sim.server import MODEL_NAME, URL, chat
from dvfsd.sim.specs import H100
from testbed.daemon import series_in
from testbed.harness import control
from testbed.pages import answer, vllm, web_server
from testbed.serving import ServedNode
from tests.support.ledger import full_snapshot


def status(**changes):
    snapshot = full_snapshot()
    snapshot = replace(snapshot, servers=(replace(snapshot.servers[0], **changes),))
    return status_text.render(node_status(snapshot, (), "", 0.0, simulated=False))


def test_status_has_each_latency_beside_its_target():
    figures = "12ms per token (target 25ms, 52% room), 1.23s to first token, "
    figures += "0.4% over 5s to first token (target p99 5s), 0.5 J per token."
    assert f"Server chat at http://127.0.0.1:8000/metrics (vLLM, GPU 0): {figures}" in status()
    assert "30ms per token (target 25ms, missed)" in status(means_s={Latency.TIME_PER_TOKEN: 0.03})
    assert "unknown time per token (target 25ms), no recent time to first" in status(means_s={}, tails={})


def test_status_names_a_servers_problem():
    shown = status(up=False, problem="it does not answer.")
    assert "not tuned to its target, so its GPUs, if known, get full speed: it does not answer." in shown
    assert "the server chat at http://127.0.0.1:8000/metrics is not" in shown
    assert "per token" not in shown


@pytest.mark.parametrize(
    ("name", "value"),
    [("latency_seconds", 0.012), ("latency_target_seconds", 0.025), ("token_energy_joules", 0.5), ("up", 1)],
)
def test_the_metrics_are_in_base_units(name, value):
    page = render(full_snapshot()).decode()
    first, *_ = series_in(page, f"dvfsd_server_{name}", server="chat")
    assert (first.value, first.labels.get("latency", "time_per_token")) == (value, "time_per_token")


@pytest.mark.parametrize("well", [True, False])
def test_doctor_scrapes_once_when_no_daemon_runs(standin, tmp_path, well):
    standin.add()
    with web_server(answer(vllm().render()) if well else answer(b"", 404)) as url:
        config = tmp_path / "config.yaml"
        config.write_text(f"state_dir: {tmp_path}\nservers: {{url: '{url}', time_per_token: 25ms}}")
        said = CliRunner().invoke(build_app("doctor"), ["doctor", "--config", str(config)]).output
    assert "GPU 0" in said
    assert (url in said, "SGLang with --enable-metrics" in said) == (not well, not well)


def test_a_servers_metrics_name_its_gpus_and_models(tmp_path):
    node = ServedNode(control(servers=(ServerTarget(URL, time_per_token=0.05),)), tmp_path, [H100] * 2)
    node.serve(chat(lambda _: 4.0, seed=0), [1])
    node.run(3)
    page = render(node.engine.snapshot()).decode()
    (gpu,), (model,) = (series_in(page, f"dvfsd_server_{name}") for name in ("gpu_info", "info"))
    assert series_in(page, "dvfsd_gpu_up", uuid=gpu.labels["uuid"])[0].labels["gpu"] == "1"
    assert model.labels == {"server": gpu.labels["server"], "engine": "vLLM", "model": MODEL_NAME}


def test_a_pods_metrics_have_the_uid_that_kubernetes_knows_it_by():
    snapshot, uid = full_snapshot(), "0f6a1c9e-5b1d-4a7e-9c3f-2d8e7b6a5c4d"
    jobs = (replace(snapshot.jobs[0], job=Job(f"pod-{uid}", JobKind.POD)),)
    assert series_in(render(replace(snapshot, jobs=jobs)).decode(), "dvfsd_job_info", uid=uid)


def test_a_recent_window_over_a_percentile_is_not_called_a_miss():
    ((target, tail),) = full_snapshot().servers[0].tails.items()
    shown = status(tails={target: replace(tail, late_share=0.02)})
    assert "2% over 5s to first token (target p99 5s, exceeded lately)" in shown
    assert "missed" not in shown


def test_targets_between_edges_share_one_line_of_advice():
    tails = {
        Percentile(Latency.TIME_TO_FIRST_TOKEN, 99, 0.4): TailSnapshot(0.0, 500, 0.25),
        Percentile(Latency.TIME_PER_TOKEN, 95, 0.04): TailSnapshot(0.0, 500, 0.025),
    }
    shown = status(server=replace(full_snapshot().servers[0].server, percentiles=tuple(tails)), tails=tails)
    assert shown.count("Add an edge") == 1
    assert "\n400ms to first token and 40ms per token each lie between two bucket edges" in shown
