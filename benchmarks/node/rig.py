"""GPU 0 with work on it, real or stand-in, and what a process costs."""

import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from dvfsd.drivers import open_driver
from testbed.daemon import CHECKOUT
from testbed.standin import Standin, build_library

STANDIN_WORK = {"launches": "spin", "training": "compute", "serving": "memory"}


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="dvfsd-") as name:
        yield Path(name)


@contextmanager
def standin_node():
    """An empty stand-in node, which this process and its children see in place of any real GPU."""
    with scratch_folder() as folder:
        node = Standin.create(folder / "node", build_library(folder))
        with mock.patch.dict(os.environ, node.env):
            yield node


@contextmanager
def child(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], cwd=CHECKOUT, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def first_gpu(*, dry_run):
    """Yield GPU 0, and a context that holds work on it and gives `switch(name) -> the last work's rate`."""
    if not dry_run:
        gpu = _open_first()
        yield gpu, partial(_torch_load, gpu.card.uuid)
        return
    with standin_node() as node:
        fake = node.add("h100")

        @contextmanager
        def standin_load():
            yield lambda name: fake.run(STANDIN_WORK.get(name, name)) or 1.0

        print("DRY RUN on the stand-in NVML: no figure below says anything about a real GPU.")
        yield _open_first(), standin_load


def _open_first():
    driver = open_driver()
    driver.connect()
    gpu = driver.open(0)
    print(f"{gpu.card.name}, driver {driver.version()}, Python {sys.version.split()[0]}", flush=True)
    return gpu


@contextmanager
def _torch_load(uuid):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
    with child(
        "-m", "benchmarks.node.torch_load", stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as load:

        def switch(name):
            print(name, file=load.stdin, flush=True)
            return float(load.stdout.readline() or sys.exit("the PyTorch workload failed; see above"))

        switch("idle")
        yield switch


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def count_series(text):
    return sum(not line.startswith("#") for line in text.splitlines())


def cpu_s(pid):
    """User and system time of all of a process's threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def rss_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def verdict(claim, holds):
    print(f"{'met   ' if holds else 'MISSED'}  {claim}", flush=True)
    return holds
