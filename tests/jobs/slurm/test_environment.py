import pytest

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.drivers import open_driver
from dvfsd.jobs.registry import JobRegistry
from dvfsd.jobs.slurm import environment
from tests.support.jobs import CARDS, START_WALL_S, at

END = str(int(START_WALL_S) + 3600)


def indices_given(tmp_path, gres_conf, numbers, **environ):
    if gres_conf is not None:
        (tmp_path / "gres.conf").write_bytes(gres_conf.encode())
    environ |= {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_GPUS": numbers,
        "SLURM_CONF": str(tmp_path / "slurm.conf"),
        "SLURMD_NODENAME": "gpu07",
    }
    gpus = environment.announce(environ, START_WALL_S).gpus
    return [card.index for card in CARDS if gpus.includes(card, CARDS)]


# The cards' device numbers, by NVML index, are 2, 3, 1 and 0.
@pytest.mark.parametrize(
    ("gres_conf", "numbers", "indices"),
    [
        (None, "0,1", [2, 3]),
        ("Name=gpu File=/dev/nvidia[0-3]", "2", [0]),
        ("Name=gpu File=/dev/nvidia[1,3]", "1", [1]),
        ("Name=gpu File=/dev/nvidia3\nName=gpu File=/dev/nvidia2\nName=mps File=/dev/nvidia0", "0", [1]),
        ("Name=gpu File=/dev/nvidia[2-3]\nName=gpu File=/dev/nvidia[0-1]", "0", [0]),
        ("AutoDetect=off\nName=gpu File=/dev/nvidia[2,3,0,1]", "0,2", [0, 3]),
        ("AutoDetect=nvidia\nName=gpu File=/dev/nvidia[2,3,0,1]", "0", [3]),
        (
            "NodeName=gpu[01-06] Name=gpu File=/dev/nvidia0\nNodeName=a,gpu[07,9] Name=gpu File=/dev/nvidia3",
            "0",
            [1],
        ),
        ('\ufeffname=GPU \\\r\n  file="/dev/nvidia[2-3]" # File=/dev/nvidia0\r\n\r\n', "0", [0]),
        ("Name=gpu File=/dev/nvidia0 Links=2,-1\nName=gpu File=/dev/nvidia1 Links=-1,2", "0", [3]),
        ("AutoDetect=nvml", "0,1", [0, 1]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-2]", "1", [2]),
        ("NodeName=gpu07 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]\nAutoDetect=nvml", "0", [3]),
        ("AutoDetect=nvidia", "0", [3]),
        ("Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21", "0", []),
        ("Name=gpu File=/dev/nvidia0", "5", []),
        ("AutoDetect=nvml", "", []),
    ],
)
def test_gres_numbers_become_the_right_cards(tmp_path, gres_conf, numbers, indices):
    assert indices_given(tmp_path, gres_conf, numbers) == indices


@pytest.mark.parametrize(
    ("gres_conf", "visible", "indices"),
    [
        ("AutoDetect=nvml", "1", []),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-2]", "1", []),
        ("", "1", []),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[1-2]", "1", [2]),
        ("Name=gpu File=/dev/nvidia[1-2]", "1", [2]),
        ("AutoDetect=nvml", "GPU-00000002-57a0-4d10-8000-000000000000", [2]),
    ],
)
def test_beside_mig_slices_a_number_gives_a_job_no_card(standin, tmp_path, gres_conf, visible, indices):
    for mig in (True, False, False):
        standin.add("h100", mig=mig)
    driver, registry = open_driver(), JobRegistry()
    cards = [driver.open(index).card for index in range(driver.connect())]
    (tmp_path / "gres.conf").write_text(gres_conf)
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1", "SLURM_CONF": str(tmp_path / "slurm.conf")}
    environ |= {"SLURMD_NODENAME": "gpu07", "CUDA_VISIBLE_DEVICES": visible}
    registry.start(environment.announce(environ, START_WALL_S).request())
    for card in reversed(cards):
        registry.attribute(card, (), 1, busy=False)
    assert [card.index for card in cards if registry.occupancy(card.uuid, at(1)).jobs] == indices


def test_an_included_file_counts(tmp_path):
    (tmp_path / "more.conf").write_text("Name=gpu File=/dev/nvidia3\n")
    assert indices_given(tmp_path, "Include more.conf\n", "0") == [1]


def test_uuids_are_used_where_slurm_gives_them(tmp_path):
    assert indices_given(tmp_path, None, "0,1", CUDA_VISIBLE_DEVICES="GPU-1,MIG-9") == [1]


@pytest.mark.parametrize("job_id", ["", "../../etc/passwd", "7\n", "9" * 400])
def test_a_job_id_is_a_number(job_id):
    with pytest.raises(InputError, match="SLURM_JOB_ID"):
        environment.announce({"SLURM_JOB_ID": job_id}, START_WALL_S)


@pytest.mark.parametrize(
    ("end", "end_wall_s"), [(END, int(END)), ("", None), ("NONE", None), (str(int(END) + 365 * 86400), None)]
)
def test_the_time_limit(end, end_wall_s):
    job = environment.announce({"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": end}, START_WALL_S)
    assert job.end_wall_s == end_wall_s


def ask(tmp_path, script):
    squeue = tmp_path / "squeue"
    squeue.write_text(f"#!/bin/sh\n{script}\n")
    squeue.chmod(0o755)
    environ = {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    return environment.ask_controller(environment.announce(environ, START_WALL_S), environ)


def test_the_controller_fills_in_this_job_and_not_its_siblings(tmp_path):
    job = ask(tmp_path, f"echo '8 1 1 low other'; echo '7 {END} 2 high (null)'")
    assert (job.end_wall_s, job.node_count, job.qos, job.account) == (int(END), 2, "high", "")


@pytest.mark.parametrize("script", ["exit 1", "exec sleep 60"])
def test_a_controller_that_does_not_answer_is_one_message(tmp_path, monkeypatch, script):
    monkeypatch.setattr(environment, "SQUEUE_TIMEOUT_S", 0.1)
    with pytest.raises(DvfsdError, match=r"cannot ask Slurm.*comment are noted"):
        ask(tmp_path, script)
