"""A minimal Debian 12, to enter as a chroot or to boot in QEMU with systemd as PID 1 and no network."""

import shutil
import subprocess
import sys

import pytest

from testbed.daemon import CHECKOUT
from testbed.needs import need, need_program, need_root
from testbed.standin import build_library
from tests.system.guest import PATIENCE_S, VENV

GUEST = CHECKOUT / ".cache/guest"
GUEST_PYTHON = "3.11"
BOOT_TIMEOUT_S = 1500  # This only ends a guest that hangs.

CHECK_UNIT = """\
[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
WorkingDirectory=/opt/check
ExecStart=/usr/bin/python3 -m {module}
StandardOutput=tty
TTYPath=/dev/ttyS0
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_guest(folder):
    need_root()
    need(GUEST.is_dir(), "needs the guest that `make .cache/guest` builds")
    run("cp", "--archive", GUEST / "root", folder / "root")
    return folder / "root"


def add_venv(root):
    """Install dvfsd in a virtual environment, as for `install-service`."""
    dist = root.parent / "wheel"
    run(sys.executable, "-m", "build", "--wheel", "--outdir", dist, CHECKOUT)
    run("chroot", root, "/usr/bin/python3", "-m", "venv", "--without-pip", VENV)
    target = root / VENV.relative_to("/") / f"lib/python{GUEST_PYTHON}/site-packages"
    for_guest = ["--target", target, "--python-version", GUEST_PYTHON, "--only-binary=:all:", "--no-compile"]
    run(sys.executable, "-m", "pip", "-qq", "install", *for_guest, *dist.glob("*.whl"))
    run("chroot", root, "/usr/bin/python3", "-m", "compileall", "-q", VENV / "lib")


def boot(root, module):
    """Run a module of steps in the guest, against the stand-in NVML. Returns what the console showed."""
    qemu = need_program("qemu-system-x86_64")
    build_library(root / "opt/standin")
    for folder in ("testbed", "tests/support", "tests/system"):
        shutil.copytree(CHECKOUT / folder, root / "opt/check" / folder)
    (root / "etc/systemd/system/check.service").write_text(CHECK_UNIT.format(module=module))
    image, log = root.parent / "root.img", root.parent / "console.log"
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
        "-append": "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet panic=-1 systemd.unit=check.service "
        # Emulated on a busy machine, Python can take longer to start than systemd's usual 90 s.
        f"systemd.default_timeout_start_sec={PATIENCE_S}",
    }
    words = (word for option in options.items() for word in option)
    subprocess.run(["timeout", str(BOOT_TIMEOUT_S), qemu, "-nodefaults", "-no-reboot", *words])
    image.unlink()
    return log.read_text(errors="replace")


def assert_passed(console, step):
    if f"passed: {step}\n" not in console:
        pytest.fail(console, pytrace=False)
