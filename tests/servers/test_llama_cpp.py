"""A real daemon and a real llama-server. The server computes on the CPU, and the stand-in NVML lists it."""

from testbed.daemon import running_daemon
from testbed.llama import busy_llama_server

KEY = "s3cret-key"


def test_a_loose_target_lowers_the_clock_and_an_impossible_one_lifts_it(standin, tmp_path):
    (tmp_path / "key").write_text(KEY)
    other, served = standin.add(), standin.add()

    def config(target):
        entry = f"{{url: '{url}', time_per_token: {target}, key_file: {tmp_path / 'key'}}}"
        return f"mode: control\nslowdown_budget: 0%\nservers: [{entry}]\n"

    with busy_llama_server(tmp_path, KEY) as (llama, url):
        other.run("memory", pids=[1])
        served.run("memory", pids=[llama.pid])
        with running_daemon(tmp_path, config("10s")) as daemon:
            daemon.wait_until(lambda: served.lock_mhz and served.lock_mhz[1] < 1950)
            status = daemon.status()
            (server,) = status.servers
            assert (server.engine, server.gpus, server.up) == ("llama.cpp", (1,), True)
            assert 0 < server.latencies[0].mean_seconds < 10
            assert server.joules_per_token > 0
            assert other.writes() == []

            daemon.reload(config("0.001ms"))
            daemon.wait_until(lambda: daemon.status().gpus[1].cause == "latency_missed")
            assert served.lock_mhz is None
            assert "even so the server misses its target" in daemon.cli("status").stdout

            llama.kill()
            daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu="1") == 0, 10)
            assert "it does not answer" in daemon.cli("doctor", "--config", daemon.config_path).stdout
            daemon.wait_for_log("it does not answer")
            assert KEY not in daemon.log() + daemon.scrape()
