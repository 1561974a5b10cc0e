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
from dvfsd.records import Counter
from testbed.daemon import running_daemon, wait_until
from testbed.pages import answer, vllm, web_server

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
# A node in control mode polls and scrapes more often. This shows what that costs, with no write to the card.
AT_CONTROL_RATE = """
from dvfsd.cli.main import main
from dvfsd.daemon import loop
from dvfsd.servers import scrapers
assert loop.SLOW_POLL_S > loop.POLL_S and scrapers.SLOW_SCRAPE_S > scrapers.SCRAPE_S
loop.SLOW_POLL_S, scrapers.SLOW_SCRAPE_S = loop.POLL_S, scrapers.SCRAPE_S
main()
"""


@contextmanager
def observing_daemon(settings=""):
    with scratch_folder() as folder, running_daemon(folder, f"mode: observe\n{settings}") as daemon:
        yield daemon
        assert daemon.metric("dvfsd_gpu_up", gpu="0") == 1, daemon.log()
        daemon.stop()


@contextmanager
def scraping_daemon():
    """It reads a page as long as vLLM's, which this process serves."""
    page = vllm()
    page.serve(0.1, 0.01, 100)
    with (
        web_server(answer(page.render()), keep_alive=True) as url,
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


def compare_cost(switch, options):
    with (
        observing_daemon() as daemon,
        scraping_daemon() as scraping,
        mock.patch("testbed.daemon.DVFSD", (sys.executable, "-c", AT_CONTROL_RATE)),
        observing_daemon() as brisk,
        scraping_daemon() as brisk_scraping,
        running_peer(options.peer) as (peer, peer_url),
        child("-m", "benchmarks.node.bare_loop") as bare,
    ):
        others = (brisk, brisk_scraping, scraping)
        pids = (daemon.process.pid, peer.pid, bare.pid, *(each.process.pid for each in others))
        urls = (daemon.url, peer_url, *(each.url for each in others))
        cpu_shares(pids, urls, WARM_UP_S, WARM_UP_S)
        phases = []
        for work in ("idle", "compute"):
            switch(work)
            phases.append(cpu_shares(pids, urls, options.cpu_s, options.scrape_s))
        switch("idle")
        sizes_mib = [rss_mib(pid) for pid in pids]
    ours, theirs, *_, with_server = overall = [mean(shares) for shares in zip(*phases, strict=True)]
    names = ("dvfsd", "nvitop-exporter", "bare loop", "dvfsd, polling as in control")
    names += ("the same, with a server", "dvfsd, with a server")
    rows = [
        (name, f"{idle:.2%}", f"{busy:.2%}", f"{both / theirs:.2f}", f"{mib:.1f}")
        for name, idle, busy, both, mib in zip(names, *phases, overall, sizes_mib, strict=True)
    ]
    print(format_table(("", "CPU, GPU idle", "CPU, GPU busy", "of the peer's", "RSS MiB"), rows))
    return [
        verdict(
            f"at most {MAX_CPU_RATIO} of the peer's CPU: {ours / theirs:.2f}", ours <= MAX_CPU_RATIO * theirs
        ),
        verdict(f"at most {MAX_RSS_MIB} MiB: {sizes_mib[0]:.1f}", sizes_mib[0] <= MAX_RSS_MIB),
        verdict(f"with a server, less CPU than the peer: {with_server / theirs:.2f}", with_server < theirs),
        verdict(f"with a server, under {MAX_RSS_MIB} MiB: {sizes_mib[-1]:.1f}", sizes_mib[-1] < MAX_RSS_MIB),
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
    parser.add_argument("--cpu-s", type=float, default=30, help="length of the idle and of the busy phase")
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
