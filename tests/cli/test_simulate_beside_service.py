"""Simulations on a machine where the service is installed, with a configuration for its real cards."""

import pytest
from typer.testing import CliRunner

from dvfsd.base import paths
from dvfsd.cli import run
from dvfsd.cli.main import build_app
from dvfsd.config.load import DEFAULTS, load_config
from dvfsd.config.records import Mode


@pytest.fixture
def installed(tmp_path, monkeypatch):
    file = tmp_path / "config.yaml"
    file.write_text((paths.shipped("systemd") / "config.yaml").read_text() + f"state_dir: {tmp_path}/real\n")
    monkeypatch.setattr(paths, "CONFIG_FILE", file)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "own"))
    return file


def invoke(*arguments):
    return CliRunner().invoke(build_app(), arguments)


def settings_of_simulation(monkeypatch, config=None):
    """The daemon is not started, since its default port may be taken on the machine that tests."""
    read = []
    monkeypatch.setattr(run, "run_daemon", lambda _node, read_config, *_, **__: read.append(read_config()))
    run.run(simulate=True, config=config)
    return read[0]


def test_a_simulation_tunes_and_takes_neither_the_services_port_nor_its_folder(installed, monkeypatch):
    service, simulation = load_config(None), settings_of_simulation(monkeypatch)
    assert (service.mode, simulation.mode) == (Mode.OBSERVE, Mode.CONTROL)
    assert simulation.listen != service.listen
    assert simulation.state_dir == DEFAULTS.state_dir != service.state_dir


def test_a_simulation_reads_the_services_file_if_that_is_named(installed, monkeypatch):
    assert settings_of_simulation(monkeypatch, installed).mode is Mode.OBSERVE


def test_report_looks_for_the_history_where_the_simulation_keeps_it(installed, tmp_path):
    assert f"no history at {tmp_path}/own/" in str(invoke("report", "--simulate").exception)


def test_verify_tunes_its_simulated_card_though_the_service_only_observes(installed):
    result = invoke("verify", "--runs", "2", "--simulate", "h100", "--", "training", "10")
    assert result.exit_code == 0, result.exception
