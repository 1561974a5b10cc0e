"""Who may read what. A group that the machine already has plays the part of `dvfsd`."""

import grp
import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import msgspec
import pytest

from dvfsd.admin.install import UNIT, render_slurm_script
from dvfsd.base import access, paths
from dvfsd.base.errors import DvfsdError
from dvfsd.cli.report import report as report_command
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.load import load_config
from dvfsd.config.matching import servers_here
from dvfsd.config.schema import Config
from dvfsd.daemon.control.client import request_at
from dvfsd.daemon.control.protocol import Done, HoldRequest, Status, StatusRequest
from dvfsd.daemon.control.server import control_socket
from dvfsd.daemon.control.status import node_status, without_private
from dvfsd.engine.snapshot import Health
from dvfsd.exporter.metrics import render
from dvfsd.ledger.history_file import HistoryFile
from dvfsd.ledger.job_record import append_record, prune_records
from dvfsd.report.node import Question, open_report
from testbed.daemon import DVFSD, running_daemon
from testbed.needs import need_program, need_root
from testbed.pages import answer, web_server
from tests.support.ledger import full_snapshot, hour
from tests.support.users import NOBODY, as_user

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

RELEASED = Path(__file__).parents[1] / "data" / "released"
PRIVATE_WORDS = ("physics", "longjobs", "scavenger")
JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_GPUS": "0",
    "SLURM_JOB_ACCOUNT": "physics",
    "SLURM_JOB_PARTITION": "longjobs",
    "SLURM_JOB_QOS": "scavenger",
}


@pytest.fixture
def folder():
    """One that any user may enter, which pytest's own are not."""
    need_root()
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def group_id(monkeypatch):
    group = next(each for each in grp.getgrall() if each.gr_gid not in (0, NOBODY))
    monkeypatch.setattr(access, "GROUP", group.gr_name)
    return group.gr_gid


def history_in(folder):
    HistoryFile(path := folder / "history.sqlite").add(hour(1.8e9), check=False)
    return path


def all_that_opens(folder):
    return [file.read_bytes() for file in folder.rglob("*") if file.is_file() and os.access(file, os.R_OK)]


def test_an_upgraded_node_shows_other_users_its_cards_and_nothing_private(standin, folder):
    need_program("setsid")
    standin.add("v100", "memory")
    run, state = (shutil.copytree(RELEASED / name, folder / name) for name in ("run", "state"))
    shutil.rmtree(run / "journal")
    shutil.copy(state / "history.sqlite", state / "history.sqlite.damaged-1")
    for copy in (state / "jobs.jsonl.1", run / "epilog.log"):
        shutil.copy(state / "jobs.jsonl", copy)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    assert "physics" in as_user(lambda: all_that_opens(run))

    (squeue := folder / "squeue").write_text("#!/bin/sh\necho 7 4000000000 1 scavenger physics\n")
    squeue.chmod(0o700)
    env, servers = JOB | {"PATH": f"{folder}:{os.defpath}"}, "servers: [{{url: '{}', time_per_token: 25ms}}]"
    with web_server(answer(b"", 404)) as url, running_daemon(folder, servers.format(url), env=env) as daemon:

        def seen():
            return all_that_opens(run), all_that_opens(state), request_at(run, StatusRequest(), Status)

        assert daemon.cli("job", "start").returncode == 0
        daemon.wait_until(lambda: url in str(daemon.status().problems))
        daemon.wait_until(lambda: not (state / "jobs.jsonl.1").stat().st_mode & stat.S_IROTH)
        during = as_user(seen)
        (run / "epilog.log").unlink()
        subprocess.run(["sh", "-c", render_slurm_script("epilog", DVFSD, None)], env=daemon.env, check=True)
        daemon.wait_until(lambda: "longjobs" in (run / "epilog.log").read_text())
        shown = during + as_user(seen) + daemon.scrape()
    assert [word for word in (*PRIVATE_WORDS, url) if word in shown] == []
    assert all(word in shown for word in ("V100", "withheld=True", 'dvfsd_server_up{server="server-1"}'))


def test_the_public_status_and_the_metrics_name_no_pod_and_quote_no_problem():
    snapshot = full_snapshot()
    labels = {"pod-a": {"namespace": "secret-team", "pod": "secret-pod"}}
    first = snapshot.gpus[0]
    gpu = msgspec.structs.replace(first, terms=msgspec.structs.replace(first.terms, job_labels=labels))
    health = Health(config_valid=False, pods_problem="https://secret-api refuses")
    snapshot = msgspec.structs.replace(snapshot, gpus=(gpu,), health=health)
    whole = node_status(snapshot, (), "account secret-account is repeated", 0.0, simulated=False)
    public = without_private(whole, snapshot)
    assert str(whole).count("secret") == 4
    assert "secret" not in f"{public}{render(snapshot)}"
    assert (len(public.problems), public.gpus[0].energy_joules) == (2, whole.gpus[0].energy_joules)


def test_the_group_may_report_and_others_are_told_to_join_it(folder, group_id):
    path = history_in(folder)

    def report():
        with open_report(path, Config(), Question()) as opened:
            return opened.total.energy_joules

    assert str(report()) == as_user(report, [group_id])
    assert f"sudo usermod -aG {access.GROUP} $USER" in as_user(report)


def test_the_group_may_read_the_records_also_after_pruning(folder, group_id):
    for end_time in (1, 9):
        append_record({"format": 1, "end_time": end_time}, folder)
    read = (folder / "jobs.jsonl").read_text
    for _ in range(2):
        assert (as_user(read, [group_id]), "Permission denied" in as_user(read)) == (read(), True)
        prune_records(folder, 5)
    assert json.loads(read())["end_time"] == 9


def test_the_group_may_read_the_whole_status_and_change_nothing(folder, group_id):
    with control_socket(folder, lambda _, peer: Done(str(peer.may_read_private))):

        def ask(message):
            return lambda: request_at(folder, message, Done).warning

        assert [as_user(ask(StatusRequest()), groups) for groups in ([group_id], [])] == ["True", "False"]
        assert as_user(ask(HoldRequest()), [group_id]).startswith("only root")


def close_as_the_unit_does(folder):
    unit = (paths.shipped("systemd") / UNIT).read_text().replace("\\\n", " ")
    [line] = re.findall(r"^ExecStartPre=-\+(.*)", unit, re.M)
    line = line.replace(f" {paths.CONFIG_FILE.parent}/ ", f" {folder}/ ")
    subprocess.run(shlex.split(line.replace("chgrp dvfsd", f"chgrp {access.GROUP}")), check=True)


def test_the_unit_closes_the_configuration_and_its_copies_but_nothing_else(folder, group_id):
    files = [folder / name for name in ("config.yaml", "config.yaml.rpmsave", "config.yaml.users", "other")]
    for file in files:
        file.touch()
        file.chmod(0o664)
    os.chown(files[2], NOBODY, NOBODY)  # The service could not read this one any more.
    close_as_the_unit_does(folder)
    found = [(stat.S_IMODE(file.stat().st_mode), file.stat().st_gid) for file in files]
    assert found == [(0o640, group_id), (0o640, group_id), (0o664, NOBODY), (0o664, 0)]


def test_a_closed_configuration_leaves_other_users_the_defaults_and_names_the_group(
    folder, group_id, monkeypatch, capfd
):
    (file := folder / "config.yaml").write_text("jobs: {rules: [{account: physics, tune: false}]}")
    close_as_the_unit_does(folder)
    monkeypatch.setattr(paths, "CONFIG_FILE", file)
    advice = f"sudo usermod -aG {access.GROUP} $USER"
    assert "physics" in as_user(lambda: load_config(None), [group_id])
    assert advice in as_user(report_command)
    assert as_user(lambda: load_config_or_defaults(None)) == str(Config())
    assert advice in capfd.readouterr().err
    assert "Permission denied" in as_user(lambda: load_config_or_defaults(file))


def test_with_no_such_group_only_root_may_read(folder, monkeypatch):
    monkeypatch.setattr(access, "GROUP", "no such group")
    path = history_in(folder)
    assert "Permission denied" in as_user(path.read_bytes, [0])
    assert "install-service" in access.how_to_get_access()


def test_a_file_that_cannot_be_given_to_the_group_is_closed_all_the_same(folder, group_id):
    (file := folder / "jobs.jsonl").touch(0o644)
    script = f"import dvfsd.base.access as a; a.GROUP = {access.GROUP!r}; a.restrict(a.Path('{file}'))"
    command = [need_program("setpriv"), "--bounding-set=-chown", DVFSD[0], "-c", script]
    assert "only root may read" in subprocess.run(command, capture_output=True, text=True).stderr
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_server_has_a_name_for_the_metrics_that_no_other_has(tmp_path):
    def names(first):
        entries = (
            f"{{url: 'http://a/', time_per_token: 1s, name: {first}}}",
            "{url: 'http://b/', time_per_token: 1s}",
        )
        (file := tmp_path / "config.yaml").write_text(f"servers: [{', '.join(entries)}]")
        return [entry.server.name for entry in servers_here(load_config(file))]

    assert names("chat") == ["chat", "server-2"]
    with pytest.raises(DvfsdError, match="two are called 'server-2'"):
        names("server-2")
