"""What the daemon costs in observe mode, beside nvitop-exporter and a bare loop, and whether a GPU feels it.

Changes no setting. GPU 0 must be empty. Exits 1 if a target is missed.
"""

import argparse
import math
import os
import socket
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from statistics import mean, stdev
from unittest import mock

from benchmarks.node.rig import child, cpu_s, first_gpu, rss_mib, scrape, scratch_folder, verdict
from dvfsd.cli.common import format_table
from dvfsd.gpu.records import Counter
from testbed.daemon import running_daemon, wait_until
from testbed.pages import vllm, web_server

MAX_CPU_RATIO = 0.58
MAX_RSS_MIB = 80
STANDARD_ERRORS = 3  # With five rounds, noise alone passes this one time in 25.
SETTLE_S = 1.0  # The card's power is a mean over this long.
WARM_UP_S = 3.0

# Unless told otherwise, the peer aims a socket at an outside address in order to learn its own.
PEER = """
from nvitop_exporter import cli
cli.get_ip_address = lambda: "127.0.0.1"
raise SystemExit(cli.main())
"""
# A node in control mode polls more often, or under latency targets scrapes more often. These show what that
# costs, with no write to the card.
HURRIED = """
from dvfsd.cli.main import main
import {module} as module
assert module.SLOW_{rate} > module.{rate}
module.SLOW_{rate} = module.{rate}
main()
"""
FAST_POLLS = HURRIED.format(module="dvfsd.engine.engine", rate="POLL_S")
FAST_SCRAPES = HURRIED.format(module="dvfsd.servers.scrapers", rate="SCRAPE_S")


@contextmanager
def observing_daemon(settings=""):
    with scratch_folder() as folder, running_daemon(folder, f"mode: observe\n{settings}") as daemon:
        yield daemon
        assert daemon.metric("dvfsd_gpu_up", gpu="0") == 1, daemon.log()
        daemon.stop()


@contextmanager
def scraping_daemon():
    """It reads a page as long as vLLM's, which this process serves."""
    with (
        web_server(vllm().keep_serving, keep_alive=True) as url,
        observing_daemon(f"servers: {{url: '{url}', time_per_token: 25ms, match: {{index: 0}}}}") as daemon,
    ):
        yield daemon
        assert daemon.metric("dvfsd_server_up") == 1, daemon.log()


@contextmanager
def running_peer(site_folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/metrics"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), site_folder]))
    arguments = ("--bind-address", "127.0.0.1", "--port", str(port), "--interval", "1")
    with child("-c", PEER, *arguments, env={**os.environ, "PYTHONPATH": path}) as peer:

        def serves_readings():
            assert peer.poll() is None, "nvitop-exporter exited; see above"
            with suppress(OSError):
                return "\ngpu_power_usage_W{" in scrape(url)
            return False

        wait_until(serves_readings)
        yield peer, url
        assert serves_readings()


def cpu_shares(pids, urls, duration_s, scrape_s):
    """Each process's share of one core, while every URL is scraped alike."""
    start_s, before = time.monotonic(), [cpu_s(pid) for pid in pids]
    scrapes = max(round(duration_s / scrape_s), 1)
    for _ in range(scrapes):
        for url in urls:
            scrape(url)
        time.sleep(duration_s / scrapes)
    elapsed_s = time.monotonic() - start_s
    return [(cpu_s(pid) - used_s) / elapsed_s for pid, used_s in zip(pids, before, strict=True)]


@contextmanager
def hurried(script, start):
    with mock.patch("testbed.daemon.DVFSD", (sys.executable, "-c", script)), start() as daemon:
        yield daemon


def compare_cost(switch, options):
    with (
        observing_daemon() as daemon,
        scraping_daemon() as scraping,
        hurried(FAST_POLLS, observing_daemon) as polling,
        hurried(FAST_SCRAPES, scraping_daemon) as steering,
        running_peer(options.peer) as (peer, peer_url),
        child("-m", "benchmarks.node.bare_loop") as bare,
    ):
        daemons = {
            "dvfsd": daemon,
            "with a server": scraping,
            "polling as under a budget": polling,
            "scraping as under a target": steering,
        }
        pids = (*(each.process.pid for each in daemons.values()), bare.pid, peer.pid)
        urls = (*(each.url for each in daemons.values()), peer_url)
        cpu_shares(pids, urls, WARM_UP_S, WARM_UP_S)
        phases = []
        for work in ("idle", "compute", "serving"):
            switch(work)
            phases.append(cpu_shares(pids, urls, options.cpu_s, options.scrape_s))
        switch("idle")
        sizes_mib = [rss_mib(pid) for pid in pids]
    idle, compute, serving = phases
    ratios = [(one + other) / (idle[-1] + compute[-1]) for one, other in zip(idle, compute, strict=True)]
    served = [each / serving[-1] for each in serving]
    names = (*daemons, "bare loop", "nvitop-exporter")
    rows = [
        (name, *(f"{each:.2%}" for each in shares), f"{ratio:.2f}", f"{serving_ratio:.2f}", f"{mib:.1f}")
        for name, *shares, ratio, serving_ratio, mib in zip(
            names, *phases, ratios, served, sizes_mib, strict=True
        )
    ]
    columns = ("", "CPU: idle", "compute", "serving", "Of the peer's: first two", "serving", "RSS MiB")
    print(format_table(columns, rows))
    return [
        verdict(f"at most {MAX_CPU_RATIO} of the peer's CPU: {ratios[0]:.2f}", ratios[0] <= MAX_CPU_RATIO),
        verdict(f"observing a server, less CPU than the peer: {served[1]:.2f}", served[1] < 1),
        verdict(f"at the rates of a latency target, less CPU than the peer: {served[3]:.2f}", served[3] < 1),
        verdict(f"under {MAX_RSS_MIB} MiB: {max(sizes_mib[:4]):.1f}", max(sizes_mib[:4]) < MAX_RSS_MIB),
    ]


def compare_effect(quantity, measure, rounds):
    """Measure with and without a running daemon, in alternating order so that a drift cancels."""
    found = {False: [], True: []}
    for number in range(rounds):
        for watched in (False, True) if number % 2 else (True, False):
            with observing_daemon() if watched else nullcontext():
                time.sleep(SETTLE_S)
                found[watched].append(measure())
    without, beside = (f"{mean(values):.2f} (sd {stdev(values):.2f})" for values in found.values())
    changes = [on / off - 1 for off, on in zip(*found.values(), strict=True)]
    noise = STANDARD_ERRORS * stdev(changes) / math.sqrt(rounds)
    claim = f"no effect on {quantity}: {without} without, {beside} with, {mean(changes):+.2%} ± {noise:.2%}"
    return [verdict(claim, abs(mean(changes)) <= noise)]


def mean_power_w(gpu, duration_s):
    readings_w = []
    for _ in range(math.ceil(duration_s / SETTLE_S)):
        time.sleep(SETTLE_S)
        readings_w.append(gpu.read({Counter.POWER}).power_w)
    return mean(readings_w)


def launch_rate(switch, duration_s):
    switch("launches")
    time.sleep(duration_s)
    return switch("launches")


def print_counter_costs(gpu, reads=12):
    """Where the CPU goes. The reads are spaced out, because GPM skips a short window."""
    used_s = dict.fromkeys(sorted(gpu.card.counters), 0.0)
    for _ in range(reads):
        for counter in used_s:
            start_s = time.process_time()
            gpu.read({counter})
            used_s[counter] += time.process_time() - start_s
        time.sleep(0.1)
    print("CPU ms a read:", ", ".join(f"{each.value} {s / reads * 1e3:.2f}" for each, s in used_s.items()))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument(
        "--peer", required=True, help="folder from `pip install --target DIR nvitop-exporter`"
    )
    parser.add_argument("--cpu-s", type=float, default=30, help="length of each of the three phases")
    parser.add_argument("--scrape-s", type=float, default=15, help="time between scrapes of each exporter")
    parser.add_argument("--rounds", type=int, default=5, help="pairs with and without; under 2 skips them")
    parser.add_argument("--round-s", type=float, default=3, help="length of each half of a pair")
    parser.add_argument("--dry-run", action="store_true", help="use the stand-in NVML and no PyTorch")
    options = parser.parse_args()

    verdicts, rounds, round_s = [], options.rounds, options.round_s
    with first_gpu(dry_run=options.dry_run) as (gpu, load):
        if rounds > 1:
            verdicts += compare_effect("idle watts", lambda: mean_power_w(gpu, round_s), rounds)
        with load() as switch:
            verdicts += compare_cost(switch, options)
            if rounds > 1:
                verdicts += compare_effect("launch batches/s", lambda: launch_rate(switch, round_s), rounds)
        print_counter_costs(gpu)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
