"""The image, built and then run by the chart under a real kubelet in QEMU: `make test-kubernetes`.

The control plane runs here. Containers and the kubelet run only in the guest: see kubernetes_node.py.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import xmlrpc.client
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from dvfsd import __version__
from testbed.daemon import CHECKOUT, PATIENCE_S, wait_until
from testbed.field import CAPS_MHZ, CONTROL, cap_of
from testbed.kubernetes import (
    IMAGE,
    NODE,
    SERVICE_IP,
    SERVICE_NETWORK,
    TOOLS,
    output,
    running_cluster,
)
from testbed.needs import need_program
from testbed.standin import COMPILER, build_library
from tests.system import kubernetes_node

DVFSD_IMAGE, BASE_IMAGE, SLEEP_IMAGE = f"{IMAGE}:{__version__}", "localhost/base:1", "localhost/sleep:1"
CLIENT = "nvidia.com/gpu.deploy.client"
CAP_SYS_ADMIN = 21
KUBELET_PORT = 10250
STEP_TIMEOUT_S = 600  # For one step in the emulator, on a busy machine.
NODE_UNIT = """\
[Service]
WorkingDirectory=/opt/check
ExecStart=/usr/bin/python3 -m kubernetes_node
StandardOutput=tty
TTYPath=/dev/ttyS0

[Unit]
FailureAction=poweroff-force
Wants=dbus.service
"""

pytestmark = pytest.mark.timeout(5 * STEP_TIMEOUT_S)


def build_images(folder, archives):
    """Buildah runs no container: it only changes root, and with vfs it needs no kernel module."""
    storage, policy = folder / "storage", folder / "policy.json"
    policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    env = {"PATH": os.environ["PATH"], "TMPDIR": str(folder)}

    def buildah(command, *words, stdin=None):
        program = ("buildah", "--storage-driver=vfs", f"--root={storage}")
        output(*program, command, f"--signature-policy={policy}", *words, env=env, input=stdin)

    build = partial(buildah, "build", "--isolation=chroot", "--network=host", "--pull=never")
    build("--tag", BASE_IMAGE, "--file=-", TOOLS, stdin="FROM scratch\nADD base.tar /")
    # Every other pod runs this, which is quick to import under emulation.
    (context := folder / "sleep").mkdir()
    output(
        COMPILER, "-static", "-xc", "-", "-o", context / "sleep", input="int pause(); int main() {pause();}"
    )
    build("--tag", SLEEP_IMAGE, "--file=-", context, stdin='FROM scratch\nCOPY sleep /\nCMD ["/sleep"]')
    build(
        *("--tag", DVFSD_IMAGE, "--file", CHECKOUT / "packaging/Containerfile"),
        *("--build-arg", f"BASE_IMAGE={BASE_IMAGE}"),
        *("--build-arg", "PIP_OPTIONS=--no-index --find-links /wheels"),
        *("--volume", f"{CHECKOUT / '.cache/wheels'}:/wheels:ro", CHECKOUT),
    )
    archives.mkdir()
    for number, image in enumerate((SLEEP_IMAGE, DVFSD_IMAGE)):
        buildah("push", image, f"docker-archive:{archives}/{number}.tar:{image}")
    shutil.rmtree(storage)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_images_command_restores_the_cards_when_its_daemon_dies_or_will_not_stop(
    standin, tmp_path, runtime_dir, fault
):
    gpu, config = standin.add("v100", "memory"), tmp_path / "config.yaml"
    found = gpu.settings()
    config.write_text(f"{CONTROL}state_dir: {tmp_path}\nlisten: 127.0.0.1:0\n")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = subprocess.Popen([CHECKOUT / "packaging/run-and-restore", "--config", config], env=env)
    try:
        wait_until(lambda: cap_of(gpu) == CAPS_MHZ["memory"])
        os.kill(int((runtime_dir / "lock").read_text()), fault)
        if fault is signal.SIGSTOP:
            command.terminate()
        assert command.wait(PATIENCE_S) == 128 + signal.SIGKILL
    finally:
        command.terminate()
    assert gpu.settings() == found


@contextmanager
def running_guest(folder, cluster):
    """Boot the node, and yield the methods of kubernetes_node.Node."""
    root, disk, console = folder / "root", folder / "root.img", folder / "console.log"
    output("cp", "--archive", TOOLS / "node", root)
    build_images(folder, root / "opt/images")
    build_library(root / "opt/standin")
    shutil.copytree(CHECKOUT / "testbed", root / "opt/check/testbed")
    shutil.copy(kubernetes_node.__file__, root / "opt/check")
    shutil.copy(cluster.certificate, root / "etc/kubernetes.crt")
    (root / "etc/kubeconfig").write_text(
        cluster.kubeconfig(f"system:node:{NODE}", SERVICE_IP, "/etc/kubernetes.crt")
    )
    (root / "etc/systemd/system/node.service").write_text(NODE_UNIT)
    output(need_program("mke2fs"), "-q", "-t", "ext4", "-d", root, disk, "4G")
    shutil.rmtree(root)
    forwarded = (
        f"hostfwd=tcp:127.0.0.1:{port}-10.0.2.15:{port}" for port in (KUBELET_PORT, kubernetes_node.PORT)
    )
    options = {
        "-accel": "tcg",
        "-smp": "2",
        "-m": "2048",
        "-nic": f"user,model=virtio-net-pci,net={SERVICE_NETWORK},host={SERVICE_IP},{','.join(forwarded)}",
        "-display": "none",
        "-serial": f"file:{console}",
        "-kernel": TOOLS / "vmlinuz",
        "-drive": f"file={disk},format=raw,if=none,id=disk,cache=unsafe",
        "-device": "nvme,drive=disk,serial=1",
        "-append": "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off "
        f"systemd.default_timeout_start_sec={STEP_TIMEOUT_S} systemd.unit=node.service",
    }
    words = (word for option in options.items() for word in option)
    console.touch()
    qemu = subprocess.Popen([need_program("qemu-system-x86_64"), "-nodefaults", "-no-reboot", *words])
    try:
        said = partial(console.read_text, errors="replace")
        wait_until(lambda: "the node has started" in said() or qemu.poll() is not None, STEP_TIMEOUT_S, said)
        assert qemu.poll() is None, said()
        yield xmlrpc.client.ServerProxy(f"http://127.0.0.1:{kubernetes_node.PORT}")
    finally:
        qemu.kill()
        qemu.wait()
        disk.unlink()


def test_under_a_kubelet_pods_choose_and_no_cap_outlives_the_daemon_set(tmp_path):
    with running_cluster(tmp_path) as cluster, running_guest(tmp_path, cluster) as node:

        def wait(condition):
            def slowly():  # Each look takes time from the emulator.
                return condition() or time.sleep(2)

            return wait_until(
                slowly, STEP_TIMEOUT_S, lambda: cluster.kubectl("get", "events", "-A") + node.log()
            )

        def caps():
            return [lock_mhz and lock_mhz[1] for lock_mhz, *_ in node.settings()]

        def is_as_found():
            return (node.settings(), node.journal()) == (found, [])

        def uids():
            return [pod["metadata"]["uid"] for pod in cluster.daemon_pods()]

        def in_daemon(*command):
            return wait(lambda: cluster.try_in_daemon(*command))  # A starved emulator can make it time out.

        def pods_in_status():
            gpus = json.loads(in_daemon("dvfsd", "status", "--json"))["gpus"]
            return [[pod["pod"] for pod in gpu["pods"]] for gpu in gpus]

        found, capped = node.settings(), [None, 1290]
        wait(lambda: cluster.succeeds("label", "node", NODE, f"{CLIENT}=true"))
        pods = [cluster.add_pod("benchmark", {"dvfsd/tune": "off"}), cluster.add_pod("training")]
        cluster.install()
        wait(lambda: all(pod["status"]["phase"] == "Running" for pod in cluster.get("pods")["items"]))
        for index, uid in enumerate(pods):
            node.give_work(index, uid)

        # As installed, it tells the pods apart, changes nothing, and keeps a host install from starting.
        wait(lambda: cluster.daemon_set()["status"]["numberReady"] == 1)
        wait(lambda: pods_in_status() == [["benchmark"], ["training"]])
        assert node.writes(0) == node.writes(1) == []
        assert (node.capabilities(), node.lock_is_taken()) == (0, True)
        assert in_daemon("mktemp").startswith("/tmp/")

        [observer] = uids()
        config = {"mode": "control", "policy": "fixed", "fixed_clocks_mhz": CAPS_MHZ}
        cluster.install(config=config)
        wait(lambda: observer not in uids() and caps() == [None, CAPS_MHZ["memory"]])
        assert node.capabilities() == 1 << CAP_SYS_ADMIN

        # The pod that only observed has left its history to this one.
        report = json.loads(in_daemon("dvfsd", "report", "--by", "namespace", "--json"))
        assert "default" in [row["key"] for row in report["rows"]]

        # A changed ConfigMap reaches the running daemon.
        before = node.daemon_pid()
        config["fixed_clocks_mhz"] = CAPS_MHZ | {"memory": capped[1]}
        cluster.install(config=config)
        wait(lambda: caps() == capped)
        assert node.daemon_pid() == before

        # The pod opts out once the daemon is dead, so only the journal can tell its successor of the cap.
        node.kill_container()
        cluster.kubectl("annotate", "pod", "training", "dvfsd/tune=off")
        wait(is_as_found)
        cluster.kubectl("annotate", "pod", "training", "dvfsd/tune-")
        wait(lambda: caps() == capped)

        # The next pod is kept waiting for the toolkit, so only the old one can have restored the card.
        set_label = partial(cluster.kubectl, "label", "--overwrite", "node", NODE)
        for end_pod in (
            partial(cluster.kubectl, "delete", "pods", "--all", "-n", "dvfsd", "--wait=false"),
            partial(cluster.install, config=config, podAnnotations={"revision": "2"}),
            partial(set_label, f"{CLIENT}=paused-for-driver-upgrade"),
        ):
            [old] = uids()
            node.set_toolkit_ready(False)
            end_pod()
            wait(lambda old=old: old not in uids())
            assert is_as_found()
            assert not node.driver_is_loaded()
            set_label(f"{CLIENT}=true")
            node.set_toolkit_ready(True)
            wait(lambda: caps() == capped)

        assert node.driver_is_loaded()
        cluster.helm("uninstall", "dvfsd")
        wait(lambda: not uids())
        assert is_as_found()
        assert (node.writes(0), node.lock_is_taken()) == ([], False)
