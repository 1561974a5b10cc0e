"""dvfsd as people install it, run by an ordinary user away from the checkout: `make test-install`."""

import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from functools import cache
from pathlib import Path

import pytest

from testbed.daemon import CHECKOUT, PATIENCE_S, wait_until
from testbed.needs import need, need_program

OLDEST = (3, 10)

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def interpreters():
    """By version, each usable Python on the PATH or kept by pyenv or uv, or beside this one."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    homes = (pyenv / "versions", Path.home() / ".local/share/uv/python", Path(sys.base_prefix).parent)
    folders = [folder for home in dict.fromkeys(homes) for folder in home.glob("*/bin")]
    probe = "import ensurepip, json, sys; print(json.dumps([sys.version_info[:2], sys.executable]))"
    found = {}
    for folder in [*folders, *map(Path, os.get_exec_path())]:
        for python in folder.glob("python3.[1-9][0-9]"):
            if answer := subprocess.run([python, "-c", probe], capture_output=True).stdout:
                version, executable = json.loads(answer)
                found.setdefault(tuple(version), Path(executable).resolve())
    return found


def python_of(version, folder):
    """Distributions carry one Python each, so another may have to be fetched."""
    if version in interpreters():
        return interpreters()[version]
    number = ".".join(map(str, version))
    need(
        shutil.which("micromamba"), f"needs Python {number} (on the PATH, or from pyenv or uv) or micromamba"
    )
    channel = ("--override-channels", "--channel", "conda-forge")
    run("micromamba", "create", "--yes", "--prefix", folder / "fetched", *channel, f"python={number}")
    return folder / f"fetched/bin/python{number}"


def as_ordinary_user():
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def within_reach(python, folder, monkeypatch):
    """Copy a Python that lives in root's home to where an ordinary user can run it."""
    if subprocess.run(["test", "-x", python], **as_ordinary_user()).returncode == 0:
        return python
    unneeded = shutil.ignore_patterns("site-packages", "test", "*.opt-?.pyc", "*.a")
    copy = shutil.copytree(python.parents[1], folder / "python", symlinks=True, ignore=unneeded)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(copy / "lib"), prepend=os.pathsep)
    return copy / "bin" / python.name


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's own are closed to other users.
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module", params=["wheel", "git"])
def source(request, tmp_path_factory):
    if request.param == "git":
        need_program("git")
        return f"git+{CHECKOUT.as_uri()}"
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, CHECKOUT)  # By way of the source distribution.
    return next(dist.glob("*.whl"))


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_an_ordinary_user_runs_the_simulated_node(source, age, folder, monkeypatch):
    version = OLDEST if age == "oldest" else max(interpreters())
    run(within_reach(python_of(version, folder), folder, monkeypatch), "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source)

    home = folder / "home"
    home.mkdir()
    home.chmod(0o777)
    (home / "config.yaml").write_text("listen: 127.0.0.1:0\n")
    libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    user = {"cwd": home, "env": {"HOME": str(home), "TMPDIR": str(home), **libraries}, **as_ordinary_user()}
    dvfsd, log = folder / "venv/bin/dvfsd", folder / "log"

    def capped():
        return any(gpu["clock_cap_mhz"] for gpu in json.loads(run(dvfsd, "status", "--json", **user))["gpus"])

    command = [dvfsd, "run", "--config", "config.yaml", "--simulate"]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **user) as daemon:
        try:
            (url,) = wait_until(
                lambda: re.findall(r"metrics at (\S+)\n", log.read_text()), describe=log.read_text
            )
            wait_until(capped, 2 * PATIENCE_S, log.read_text)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as metrics:
                assert b'profile="hopper"' in metrics.read()
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    assert "Traceback" not in log.read_text()

    # This imports every command, and reads the other shipped folders.
    assert "install-service" in run(dvfsd, "--help", **user)
    run(dvfsd, "install-service", "--root", home / "image", **user)
    assert f"ExecStart={folder}/venv/bin/" in (home / "image/etc/systemd/system/dvfsd.service").read_text()
    run(dvfsd, "write-monitoring", home / "monitoring", **user)
    assert "DvfsdDown" in (home / "monitoring/alerts.yml").read_text()


def test_help_holds_on_the_oldest_typer_allowed(tmp_path):
    [oldest] = re.findall(r'"typer>=([\d.]+)', (CHECKOUT / "pyproject.toml").read_text())
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path, f"typer=={oldest}")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert run(sys.executable, "-c", "import typer; print(typer.__version__)", env=env).startswith(oldest)
    run(sys.executable, "-m", "pytest", "tests/cli/test_help.py", cwd=CHECKOUT, env=env)
