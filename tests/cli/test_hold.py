import os
import signal
import subprocess

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from dvfsd.base.errors import InputError
from dvfsd.cli.duration import parse_duration
from dvfsd.cli.main import build_app
from dvfsd.daemon.control.protocol import Done, HoldRequest, ResumeRequest
from dvfsd.engine.holds import load_holds
from testbed.daemon import DVFSD, PATIENCE_S, running_daemon


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), (" 30 MIN ", 1800), ("1.5h", 5400), ("1h30m", 5400), ("1d 2h", 93600)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-5m", "5ms", "1h30", "infs", "soon"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(InputError, match="Give it a unit"):
        parse_duration(text)


def invoke(*arguments):
    return CliRunner().invoke(build_app(arguments[0]), arguments, catch_exceptions=False).output


@pytest.mark.parametrize("command", ["hold", "resume"])
def test_an_unclear_target_is_refused(command):
    with pytest.raises(InputError, match="not both"):
        invoke(command, "0", "--job", "7")
    with pytest.raises(InputError, match="is empty"):
        invoke(command, "--job", "")


@pytest.mark.parametrize("rest", [[], [""]])
def test_a_missing_command_does_not_hold_the_node_for_ever(rest):
    with pytest.raises(InputError, match="no command follows"):
        invoke("hold", "--", *rest)


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("hold"), args=["--simulate", "h100"]) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon, monkeypatch):
    monkeypatch.setenv("DVFSD_RUNTIME_DIR", shared_daemon.env["DVFSD_RUNTIME_DIR"])
    yield shared_daemon
    shared_daemon.request(ResumeRequest(), Done)


def test_resume_says_when_there_was_no_hold(daemon):
    assert invoke("resume") == "There was no hold to end.\n"
    assert invoke("hold", "--", "0", "1,2").startswith("Holding GPU 0, 1, 2 ")
    assert invoke("resume", "3").startswith("There was no hold to end on GPU 3.\n")
    assert invoke("resume") == "Resumed every GPU.\n"


def test_a_command_gets_its_arguments_input_and_signals_and_gives_its_status(daemon):
    script = 'cat; echo "$@"; yes | head -0; exit 7'  # With SIGPIPE ignored, `yes` would complain.
    command = [*DVFSD, "hold", "--", "sh", "-c", script, "sh", "--simulate=x", "--", "-h"]
    result = subprocess.run(command, input="in\n", capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\n--simulate=x -- -h\n", "")
    assert daemon.status().holds == ()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_hold_ends_with_its_command_and_leaves_others_holds_alone(daemon, number):
    daemon.request(HoldRequest(("1",), reason="mine"), Done)
    command = [*DVFSD, "hold", "0", "1", "--", "sh", "-c", "echo started; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as held:
        assert held.stdout.readline() == b"started\n"
        daemon.request(ResumeRequest(("0",)), Done)
        assert [hold.owner_pid for hold in daemon.status().holds] == [None, held.pid, held.pid]
        assert f"process {held.pid} (sh)" in daemon.status().gpus[0].reason
        held.send_signal(number)
        os.waitid(os.P_PID, held.pid, os.WEXITED | os.WNOWAIT)  # It stays a zombie, as under a busy parent.
        daemon.wait_until(lambda: f"process {held.pid}" not in daemon.status().gpus[0].reason)
        assert [hold.reason for hold in daemon.status().holds] == ["mine"]
    assert held.returncode == -number


def test_a_commands_saved_hold_does_not_pass_to_another_process_with_its_pid(daemon):
    subprocess.run([*DVFSD, "hold", "--", "true"], check=True, timeout=PATIENCE_S)
    [saved] = load_holds(daemon.runtime_dir)
    assert replace(saved, owner_pid=os.getpid()).lapsed(0)


def test_with_no_daemon_a_command_is_still_tried_and_fails_as_in_a_shell():
    result = subprocess.run([*DVFSD, "hold", "--", "./absent"], capture_output=True, text=True)
    assert result.returncode == 127
    assert result.stderr.splitlines() == [
        "dvfsd: no daemon is running. The hold is left for when it is back.",
        "dvfsd: cannot run './absent': No such file or directory.",
    ]


def test_a_script_with_no_interpreter_line_runs_as_under_env(tmp_path):
    script = tmp_path / "plain"
    script.write_text('echo "$1"; exit 7\n')
    script.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for name in (script, script.name):
        result = subprocess.run([*DVFSD, "hold", "--", name, "a b"], capture_output=True, text=True, env=env)
        assert (result.returncode, result.stdout) == (7, "a b\n")
