import pytest

from tests.support.ledger import write_history
from tests.support.traces import invoke


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Write a node's history, and return a function that reports on it."""

    def write(*hours, name="a"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv("DVFSD_NODE_NAME", name)
        write_history(tmp_path / name / "history.sqlite", *hours)
        config = tmp_path / name / "config.yaml"
        config.write_text(f"state_dir: {tmp_path / name}\ntimezone: UTC\nhost_watts_per_gpu: 100\n")
        return lambda *arguments: invoke("report", "--config", config, *arguments)

    return write
