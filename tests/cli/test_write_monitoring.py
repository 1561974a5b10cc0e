import pytest
from typer.testing import CliRunner

from dvfsd.base.errors import DvfsdError
from dvfsd.cli.main import build_app
from testbed.prometheus import promtool


def write(*arguments):
    command = ["write-monitoring", *map(str, arguments)]
    return CliRunner().invoke(build_app(command[0]), command, catch_exceptions=False)


def test_what_it_writes_loads_in_prometheus(tmp_path):
    folder = tmp_path / "new" / "folder"
    assert "dashboard.json" in write(folder).stdout
    checked = promtool("check", "config", folder / "prometheus.yml")
    assert checked.returncode == 0 and "2 rule files found" in checked.stdout
    assert write(folder).exit_code == 0


def test_a_sites_own_file_is_replaced_only_by_force(tmp_path):
    own = tmp_path / "prometheus.yml"
    own.write_text("ours")
    with pytest.raises(DvfsdError, match=r"another prometheus\.yml.*--force"):
        write(tmp_path)
    assert (own.read_text(), list(tmp_path.glob("*.json"))) == ("ours", [])
    write(tmp_path, "--force")
    assert "job_name: dvfsd" in own.read_text()


def test_a_file_in_place_of_the_directory_gets_one_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DvfsdError, match="cannot write in"):
        write(tmp_path / "file")
