"""The shipped unit under a real systemd, as PID 1 in QEMU: `make test-systemd`. The steps are in guest.py."""

import shutil
import subprocess
import sys

import pytest

from testbed.daemon import CHECKOUT
from testbed.needs import need, need_program, need_root
from testbed.standin import build_library
from tests.system.guest import STEPS

GUEST = CHECKOUT / ".cache/guest"
GUEST_PYTHON = "3.11"
VENV = "opt/my dvfsd 100%"  # Awkward for a unit file.
BOOT_TIMEOUT_S = 900

CHECK_UNIT = f"""\
[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
WorkingDirectory=/opt/check
ExecStart="/{VENV.replace("%", "%%")}/bin/python" -m tests.system.guest
StandardOutput=tty
TTYPath=/dev/ttyS0
"""

pytestmark = pytest.mark.timeout(BOOT_TIMEOUT_S + 300)


def run(*command):
    subprocess.run(command, check=True)


def fill(root, dist):
    """Add dvfsd in a virtual environment, the stand-in NVML and the steps to a copy of the guest."""
    run("cp", "--archive", GUEST / "root", root)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", dist, CHECKOUT)
    run("chroot", root, "/usr/bin/python3", "-m", "venv", "--without-pip", f"/{VENV}")
    target = root / VENV / f"lib/python{GUEST_PYTHON}/site-packages"
    for_guest = ["--target", target, "--python-version", GUEST_PYTHON, "--only-binary=:all:", "--no-compile"]
    run(sys.executable, "-m", "pip", "-qq", "install", *for_guest, *dist.glob("*.whl"))
    run("chroot", root, "/usr/bin/python3", "-m", "compileall", "-q", f"/{VENV}/lib")
    build_library(root / "opt/standin")
    for folder in ("testbed", "tests/support", "tests/system"):
        shutil.copytree(CHECKOUT / folder, root / "opt/check" / folder)
    (root / "etc/systemd/system/check.service").write_text(CHECK_UNIT)


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    need_root()
    need(GUEST.is_dir(), "needs the guest that `make test-systemd` builds")
    qemu = need_program("qemu-system-x86_64")
    folder = tmp_path_factory.mktemp("guest")
    root, image, log = folder / "root", folder / "root.img", folder / "console.log"
    fill(root, folder / "dist")
    run(need_program("mke2fs"), "-q", "-t", "ext4", "-d", root, image, "1G")
    shutil.rmtree(root)
    options = {
        "-accel": "tcg",
        "-m": "1024",
        "-nic": "none",
        "-display": "none",
        "-serial": f"file:{log}",
        "-kernel": GUEST / "vmlinuz",
        "-drive": f"file={image},format=raw,if=none,id=disk",
        "-device": "nvme,drive=disk,serial=1",
        "-append": "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet panic=-1 systemd.unit=check.service",
    }
    words = (word for option in options.items() for word in option)
    subprocess.run(["timeout", str(BOOT_TIMEOUT_S), qemu, "-nodefaults", "-no-reboot", *words])
    image.unlink()
    return log.read_text(errors="replace")


@pytest.mark.parametrize("step", [step.__name__ for step in STEPS])
def test_the_service(console, step):
    if f"passed: {step}\n" not in console:
        pytest.fail(console, pytrace=False)
