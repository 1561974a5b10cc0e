"""What `status`, the metrics and `doctor` say of a server."""

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from dvfsd.cli import status_text
from dvfsd.cli.main import build_app
from dvfsd.config.records import Latency
from dvfsd.daemon.control.status import node_status
from dvfsd.exporter.metrics import render
from testbed.daemon import series_in
from testbed.pages import answer, vllm, web_server
from tests.support.ledger import full_snapshot


def status(**changes):
    snapshot = full_snapshot()
    snapshot = replace(snapshot, servers=(replace(snapshot.servers[0], **changes),))
    return status_text.render(node_status(snapshot, (), "", 0.0, simulated=False))


def test_status_has_each_latency_beside_its_target():
    figures = "12ms per token (target 25ms, 52% room), 1.23s to first token, "
    figures += "0.4% over 5s to first token (target p99 5s), 0.5 J per token."
    assert f"Server http://127.0.0.1:8000/metrics (vLLM, GPU 0): {figures}" in status()
    assert "30ms per token (target 25ms, missed)" in status(means_s={Latency.TIME_PER_TOKEN: 0.03})
    assert "unknown time per token (target 25ms), no recent time to first" in status(means_s={}, tails={})


def test_status_names_a_servers_problem():
    shown = status(up=False, problem="it does not answer.")
    assert "not tuned to its target, so its GPUs, if known, get full speed: it does not answer." in shown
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
