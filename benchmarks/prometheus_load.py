"""What dvfsd costs a Prometheus, measured on 1,000 GPUs and scaled to 10,000.

    python -m benchmarks.prometheus_load

One daemon on the simulated 8-GPU H100 node is scraped under many names by a real Prometheus, which runs the
shipped rules and alerts at the shipped interval. It takes seven minutes.
"""

import re
import tempfile
import time
import urllib.request
from pathlib import Path

from dvfsd.cli.common import format_table
from testbed.daemon import running_daemon
from testbed.prometheus import Prometheus, running_prometheus

GPUS_PER_NODE = 8
NODES = 125
FLEET_GPUS = 10_000
INTERVAL_S = 30
WARM_UP_S = 240
MEASURED_S = 180


def own_metric(prometheus: Prometheus, name: str) -> float:
    with urllib.request.urlopen(f"{prometheus.url}/metrics") as response:
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", response.read().decode(), re.M)))


def measure(scratch: Path) -> dict[str, float]:
    with running_daemon(scratch / "daemon", "mode: control\n", ("--simulate", "h100")) as daemon:
        targets = {f"node-{number}": daemon.address for number in range(NODES)}
        with running_prometheus(scratch, targets, f"{INTERVAL_S}s") as prometheus:
            empty_bytes = own_metric(prometheus, "process_resident_memory_bytes")
            time.sleep(WARM_UP_S)
            counters = ("process_cpu_seconds_total", "prometheus_tsdb_head_samples_appended_total")
            before = [own_metric(prometheus, name) for name in counters]
            time.sleep(MEASURED_S)
            cpu_s, samples = (
                own_metric(prometheus, name) - old for name, old in zip(counters, before, strict=True)
            )
            assert prometheus.query("sum(up)")[0][1] == NODES, "some scrapes failed"
            return {
                "Series scraped": prometheus.query("sum(scrape_samples_scraped)")[0][1],
                "Series held, with rules and ended jobs": own_metric(
                    prometheus, "prometheus_tsdb_head_series"
                ),
                "Samples a second": samples / MEASURED_S,
                "Percent of one core": 100 * cpu_s / MEASURED_S,
                "MiB over an empty Prometheus": (
                    own_metric(prometheus, "process_resident_memory_bytes") - empty_bytes
                )
                / 2**20,
            }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(Path(scratch))
    gpus = NODES * GPUS_PER_NODE
    rows = [(name, f"{value:,.1f}", f"{value * FLEET_GPUS / gpus:,.0f}") for name, value in figures.items()]
    print(format_table(["", f"{gpus:,} GPUs, measured", f"{FLEET_GPUS:,} GPUs, scaled"], rows))


if __name__ == "__main__":
    main()
