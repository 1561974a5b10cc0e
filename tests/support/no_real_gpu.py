"""Keeps the test process and its children away from a real NVML, on any machine and with no compiler."""

import atexit
import functools
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.standin import LIBRARY_NAME
from tests.support import no_host_files

# Readable by all, because some tests run a child as another user.
ROOT = Path(tempfile.mkdtemp(prefix="dvfsd-tests-"))
STANDIN_DIR = ROOT / "standin"
BLOCKER_DIR = ROOT / "blocker"
SITE_DIR = ROOT / "site"


def install() -> None:
    ROOT.chmod(0o755)
    atexit.register(shutil.rmtree, ROOT, ignore_errors=True)
    # The dynamic loader gives up at a broken library, rather than searching on for a sound one.
    _publish(BLOCKER_DIR / LIBRARY_NAME, "")
    _publish(SITE_DIR / "sitecustomize.py", inspect.getsource(no_host_files))
    os.environ.pop("DVFSD_STANDIN", None)
    os.environ.update(guarded(os.environ))
    _guard_children_with_their_own_environment()
    sys.addaudithook(_refuse_real_library)  # This process read its LD_LIBRARY_PATH before we could set it.


def guarded(env) -> dict[str, str]:
    """The environment with the blocker ahead of every library folder but a stand-in's, and CUDA blinded.

    It also has Python start with `no_host_files`.
    """
    folders = [folder for folder in env.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    standins = [folder for folder in folders if _is_standin(Path(folder, LIBRARY_NAME))]
    library_path = os.pathsep.join(dict.fromkeys([*standins, str(BLOCKER_DIR), *folders]))
    sites = filter(None, [*env.get("PYTHONPATH", "").split(os.pathsep), str(SITE_DIR)])
    python_path = os.pathsep.join(dict.fromkeys(sites))
    return {**env, "LD_LIBRARY_PATH": library_path, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": python_path}


def _publish(file: Path, text: str) -> None:
    file.parent.mkdir()
    file.parent.chmod(0o755)
    file.write_text(text)
    file.chmod(0o644)


def _is_standin(library: Path) -> bool:
    return os.access(library, os.R_OK) and b"DVFSD_STANDIN" in library.read_bytes()


def _guard_children_with_their_own_environment() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_guarded(*args, **kwargs):
        call = inspect.signature(start).bind(*args, **kwargs)
        env = call.arguments.get("env")
        call.arguments["env"] = guarded(os.environ if env is None else env)
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = start_guarded


def _refuse_real_library(event: str, args: tuple) -> None:
    if event != "ctypes.dlopen" or "libnvidia-ml" not in (name := str(args[0])):
        return
    # A bare name resolves to the library of that name that is loaded already, which can only be a stand-in.
    loaded = name == LIBRARY_NAME and LIBRARY_NAME in Path("/proc/self/maps").read_text()
    if not loaded and not (os.sep in name and _is_standin(Path(name))):
        raise OSError(f"tests may not load {name}")
