"""Actuators on the stand-in's cards, and journals that a dead process has left behind."""

import os
import signal
import traceback

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.base.paths import runtime_dir
from dvfsd.gpu.nvml.driver import NvmlDriver

DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "binary": lambda data: b'{"\xff\xfe": "\x80"}',
    "wrong shape": lambda data: b'{"format": 1, "applied": "x"}',
    "nested": lambda data: b'{"format": 1, "applied": ' + b"[" * 100_000,
    "no position": lambda data: b'{"format": 1, "applied": [], "pending": null}',
    "long position": lambda data: b'{"format": 1, "applied": null, "pending": [1, 2, 3]}',
    "impossible position": lambda data: b'{"format": 1, "applied": [-1], "pending": null}',
}


def actuator_for(gpu, lever=None):
    driver = NvmlDriver()
    driver.connect()
    card = driver.open(gpu.index).card
    return Actuator(card, driver.controls(gpu.index), Journal(runtime_dir()), lever or card.levers[0])


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def was_killed(work):
    """Do the work in a child process, and say whether SIGKILL ended it."""
    if (pid := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def strand(gpus, setting):
    """Leave a setting on these cards, as a daemon that is killed does."""

    def work():
        for actuator in [actuator_for(gpu) for gpu in gpus]:
            actuator.apply(setting)
        kill_self()

    before = [gpu.settings() for gpu in gpus]
    assert was_killed(work)
    assert all(gpu.settings() != settings for gpu, settings in zip(gpus, before, strict=True))


def damage_journal(kind):
    for path in Journal(runtime_dir()).folder.glob("*"):
        path.write_bytes(DAMAGE[kind](path.read_bytes()))
