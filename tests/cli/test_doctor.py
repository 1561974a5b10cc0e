"""`dvfsd doctor`, on the stand-in NVML."""

import json
import re
import subprocess

import pytest
from typer.testing import CliRunner

from dvfsd.actuator.journal import Entry, Journal
from dvfsd.admin import card_notes, places
from dvfsd.admin import doctor as checkup
from dvfsd.cli.main import build_app
from dvfsd.gpu.records import Counter, Lever
from testbed.daemon import DVFSD
from testbed.standin import Code

ALL_CAPABILITIES = "000001ffffffffff"
HOST_UID_MAP = "         0          0 4294967295\n"


@pytest.fixture
def doctor(standin, tmp_path, monkeypatch):
    """Runs the command as root on the host would, unless told otherwise."""
    monkeypatch.setattr(checkup, "OWN_PROCESS", tmp_path)

    def run(*options, config="", capabilities=ALL_CAPABILITIES, uid_map=HOST_UID_MAP):
        (tmp_path / "status").write_text(f"Name:\tdvfsd\nCapEff:\t{capabilities}\n")
        (tmp_path / "uid_map").write_text(uid_map)
        (tmp_path / "config.yaml").write_text(f"state_dir: {tmp_path}\n{config}")
        arguments = ["doctor", "--config", str(tmp_path / "config.yaml"), *options]
        result = CliRunner().invoke(build_app("doctor"), arguments, catch_exceptions=False)
        assert standin.writes() == []
        return result

    return run


def test_every_counter_has_a_reading_that_shows_it_works():
    assert checkup.READINGS.keys() == set(Counter)


def test_directories_that_suit_this_command_but_not_the_service_are_named(
    standin, doctor, tmp_path, monkeypatch
):
    standin.add("h100")
    (tmp_path / "mounts").write_text(f"30 1 0:40 / {tmp_path} rw - nfs4 server:/export rw\n")
    monkeypatch.setattr(places, "MOUNTS", tmp_path / "mounts")
    output = doctor(config="profile_dir: /tmp/dvfsd-profiles").output
    assert "Warning: the service cannot read profile_dir" in output
    assert f"Warning: state_dir, {tmp_path}, is on nfs4" in output


def test_a_healthy_card_is_ready(standin, doctor):
    gpu = standin.add("h100")
    result = doctor(config="mode: control")
    assert result.exit_code == 0
    for text in (gpu.uuid, "locked_clocks", "hopper", "345 to 1980 MHz", "nvlink 450 GB/s", "gpm", "Nothing"):
        assert text in result.output
    assert "failing" not in result.output


def test_what_else_steers_a_card_or_skews_its_figures_is_shown_and_is_no_failure(
    standin, doctor, tmp_path, monkeypatch
):
    standin.add("h100", "memory", driver=595)
    standin.add("b200", driver=595).steer(profile_bits=[1], smoothing=True)
    standin.add("rtx2080ti").limit_from_controller(120)
    standin.add("a100", counter_pct=57)
    standin.add("rtx2080ti", name=b"NVIDIA GeForce RTX 4070 Laptop GPU")
    standin.add("rtx2080ti")
    (tmp_path / "0000:15:00.0").mkdir()
    (tmp_path / "0000:15:00.0/power").write_text("Runtime D3 status:          Enabled (fine-grained)\n")
    monkeypatch.setattr(card_notes, "DRIVER_GPUS", tmp_path)
    result = doctor(config="mode: control")
    plain, blackwell, held, miscounting, *laptops = result.output.split("\n\n")[1:7]
    assert result.exit_code == 0
    assert "note" not in plain and "smoothing" not in plain
    assert "power profile max_q; power smoothing on" in blackwell
    assert "held to 120 W where 250 W is requested" in held
    assert re.search(r"disagree: the counter runs at 5\d% .* The power reading is used", miscounting)
    assert ["keeps it awake" in laptop for laptop in laptops] == [True, True]


def test_a_card_that_lists_no_clocks_is_told_that_and_not_that_they_cannot_be_set(standin, doctor):
    standin.add("gb10")
    assert "GPU 0: the driver lists no supported clocks for it" in doctor().output


def test_a_mostly_assumed_profile_is_named_with_the_way_to_measure_it(standin, doctor):
    standin.add("h100")
    standin.add("h100")
    config = "mode: control\ngpus: [{match: {index: 1}, profile: blackwell}]"
    result = doctor(config=config)
    assert [line.split(maxsplit=1)[1] for line in result.output.splitlines() if "profile " in line] == [
        "hopper",
        "blackwell, which is mostly assumed for this card. `dvfsd calibrate --gpu 1` measures it.",
    ]
    assert result.exit_code == 0
    assert json.loads(doctor("--json").output)["gpus"][0]["assumed_classes"] == ["communication"]


def test_json_gives_each_card_its_own_lever_profile_and_obstacles(standin, doctor):
    for kind in ("v100", "p100", "gtx1080ti", "mig", "vgpu"):
        standin.add(kind)
    report = json.loads(doctor("--json").output)
    gpus = report["gpus"]
    assert (report["format"], report["driver_version"], report["obstacles"]) == (1, "580.0-standin", [])
    assert [gpu["lever"] for gpu in gpus] == [
        "locked_clocks",
        "application_clocks",
        "power_limit",
        "none",
        "none",
    ]
    assert [gpu["profile"] for gpu in gpus[:2]] == ["volta", "pascal"]
    assert "energy" not in gpus[2]["counters"]
    assert gpus[0]["obstacles"] == gpus[1]["obstacles"] == []
    for gpu, words in zip(gpus[2:], ("policy: fixed", "MIG", "vGPU"), strict=True):
        assert words in gpu["obstacles"][0]


@pytest.mark.parametrize(("mode", "exit_code"), [("observe", 0), ("control", 1)])
@pytest.mark.parametrize(
    ("process", "words"),
    [({"capabilities": "00000000a80425fb"}, "CAP_SYS_ADMIN"), ({"uid_map": "0 0 1\n"}, "PrivateUsers")],
)
def test_missing_privilege_is_named_and_fails_only_control(standin, doctor, mode, exit_code, process, words):
    standin.add("h100")
    result = doctor(config=f"mode: {mode}", **process)
    assert words in result.output
    assert result.exit_code == exit_code


@pytest.mark.parametrize("uid", [0, 1000])
def test_root_without_the_capability_is_not_told_to_run_as_root(standin, doctor, monkeypatch, uid):
    standin.add("h100")
    monkeypatch.setattr("os.geteuid", lambda: uid)
    assert ("Run as root" in doctor(capabilities="00000000a80425fb").output) == bool(uid)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("gpus: [{match: {index: 0}, lever: locked_clocks}]", "lacks the configured lever"),
        ("gpu_power_budget_watts: 50", "125 W"),
    ],
)
def test_a_configuration_that_the_cards_cannot_meet_is_an_obstacle(standin, doctor, config, words):
    standin.add("p100")
    assert words in doctor(config=config).output.partition("In the way of control")[2]


@pytest.mark.parametrize(("kind", "exit_code"), [("mig", 0), ("gtx1080ti", 1)])
def test_an_obstacle_fails_control_only_if_something_can_be_done_about_it(standin, doctor, kind, exit_code):
    standin.add("h100")
    standin.add(kind)
    result = doctor(config="mode: control")
    assert "GPU 1" in result.output.partition("In the way of control")[2]
    assert result.exit_code == exit_code


def test_settings_left_by_an_earlier_run_are_shown_and_not_touched(standin, doctor, runtime_dir):
    journal = Journal(runtime_dir)
    uuid = standin.add("h100").uuid
    with journal.claim(uuid):
        journal.write(Entry(uuid=uuid, lever=Lever.LOCKED_CLOCKS, found=(), applied=(345, 900)))
    assert "dvfsd restore" in doctor().output
    assert len(journal.entries()) == 1


def test_bad_cards_do_not_hide_the_others(standin, doctor, monkeypatch):
    monkeypatch.setattr(checkup, "CARDS_S", 3.0)
    standin.add("h100").hang()
    standin.add("h100").fail(Code.UNKNOWN)
    standin.add("h100").report_nonsense()
    standin.add("h100")
    result = doctor("--json")
    hung, lost, raving, healthy = json.loads(result.output)["gpus"]
    assert result.exit_code == 1
    assert "did not answer" in hung["obstacles"][0]
    assert "unknown error" in lost["obstacles"][0]
    assert "utilization" in raving["failing_counters"]
    assert (healthy["up"], healthy["obstacles"], healthy["failing_counters"]) == (True, [], [])


def test_a_cards_name_cannot_move_the_cursor(standin, doctor):
    standin.add("h100", name=b"H100\x1b[2J\nGPU 9: forged")
    assert "H100\\x1b[2J\\nGPU 9" in doctor().output


def test_with_no_driver_there_is_one_message_and_still_json():
    result = subprocess.run([*DVFSD, "doctor", "--json"], capture_output=True, text=True)
    [message] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "no NVIDIA driver is installed" in message
    assert json.loads(result.stdout)["driver_problem"] in message


def test_deep_idle_is_one_line_for_each_card_and_no_obstacle(standin, doctor):
    standin.add("l40s")
    standin.add("h100")
    result = doctor(config="mode: control\ndeep_idle_after: 5m")
    assert result.exit_code == 0
    assert re.findall(r"deep idle (.*)", result.output) == [
        "after 5m, it lowers the memory clock from 9001 to 405 MHz",
        "none, because this card takes no memory lock while it runs",
    ]
