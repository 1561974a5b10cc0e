"""Servers under a real daemon."""

import threading

from testbed.daemon import PATIENCE_S, running_daemon
from testbed.pages import vllm, web_server


def test_the_simulated_node_has_a_server_whose_two_gpus_get_one_cap(tmp_path):
    with running_daemon(tmp_path, args=("--simulate", "serving")) as daemon:

        def capped_for_the_target():
            return [
                gpu for gpu in daemon.status().gpus if gpu.cause == "latency_target" and gpu.clock_cap_mhz
            ]

        assert [gpu.index for gpu in daemon.wait_until(capped_for_the_target)] == [0, 1]
        assert "per token (target 15ms" in " ".join(daemon.cli("status").stdout.split())
        daemon.wait_for_log("to keep the server's target")


def test_a_server_that_hangs_costs_neither_the_loop_nor_another_servers_target(standin, tmp_path):
    gpus = [standin.add(), standin.add()]
    for gpu in gpus:
        gpu.run("memory")
    page, answering = vllm().keep_serving, threading.Event()
    answering.set()

    def fickle(request):
        answering.wait(PATIENCE_S)
        page(request)

    def unmeasured():
        return [gpu.cause == "latency_unmeasured" for gpu in daemon.status().gpus]

    with web_server(page) as steady_url, web_server(fickle) as fickle_url:
        entries = (
            f"{{url: '{url}', time_per_token: 25ms, match: {{index: {index}}}}}"
            for index, url in enumerate([steady_url, fickle_url])
        )
        with running_daemon(tmp_path, f"mode: control\nservers: [{', '.join(entries)}]\n") as daemon:
            daemon.wait_until(lambda: all(gpu.clock_cap_mhz for gpu in daemon.status().gpus))
            answering.clear()
            daemon.wait_until(lambda: unmeasured() == [False, True])
            daemon.wait_until(lambda: gpus[1].lock_mhz is None)
            status = daemon.status()
            assert all(gpu.up for gpu in status.gpus)
            assert "did not arrive within the limit of 2 s" in status.problems[0]
            daemon.wait_for_log("did not arrive")
            answering.set()
            daemon.wait_for_log("has its target again")
