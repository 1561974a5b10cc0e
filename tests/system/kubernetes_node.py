"""Runs in the guest of check_image.py: makes it a GPU node, then does for the test what needs the node.

It stands in for the GPU Operator too. The driver's library lies where the Operator puts it, and a runtime
named "nvidia" mounts it into containers, as the NVIDIA Container Toolkit does.
"""

import json
import os
import subprocess
from pathlib import Path
from xmlrpc.server import SimpleXMLRPCServer

from testbed.standin import LIBRARY_NAME, Standin

PORT = 8000
LIBRARIES = "usr/lib/x86_64-linux-gnu"
DRIVER_LIBRARIES = Path("/run/nvidia/driver", LIBRARIES)
CARDS = Path("/run/cards/node")
RUNTIME_DIR = Path("/run/dvfsd")
TOOLKIT_READY = Path("/run/nvidia/validations/toolkit-ready")

# QEMU's network is 10.0.2.0/24. The pods have its upper half, for which this node answers ARP.
BOOT = f"""
modprobe --all virtio_pci virtio_net overlay veth
echo 127.0.0.1 localhost >/etc/hosts
ip link set lo up
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
ip route add default via 10.0.2.1
echo 1 >/proc/sys/net/ipv4/conf/eth0/proxy_arp
echo 0 >/proc/sys/net/ipv4/neigh/eth0/proxy_delay
mkdir -p {DRIVER_LIBRARIES} {CARDS.parent} /etc/cni/net.d {TOOLKIT_READY.parent}
cp /opt/standin/{LIBRARY_NAME} {DRIVER_LIBRARIES}
touch {TOOLKIT_READY}
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.0.2.128/25", "routes": [{"dst": "0.0.0.0/0"}]},
}
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/sleep:1"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {runtime_type = "io.containerd.runc.v2", options = {SystemdCgroup = true}}
nvidia.runtime_type = "io.containerd.runc.v2"
nvidia.options.SystemdCgroup = true
nvidia.base_runtime_spec = "/etc/nvidia.json"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "10m",
    "syncFrequency": "10s",
}
START = """
systemctl start containerd
for image in /opt/images/*; do ctr --namespace k8s.io images import $image; done
systemd-run --unit kubelet kubelet --config /etc/kubelet.json --kubeconfig /etc/kubeconfig \
    --hostname-override gpu-node --node-ip 10.0.2.15
"""


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def nvidia_runtime_spec():
    spec = json.loads(shell("ctr oci spec"))
    spec["process"]["env"] = [f"DVFSD_STANDIN={CARDS}"]
    mounts = {DRIVER_LIBRARIES / LIBRARY_NAME: f"/{LIBRARIES}/{LIBRARY_NAME}", CARDS.parent: CARDS.parent}
    for source, target in mounts.items():
        spec["mounts"].append({"source": str(source), "destination": str(target), "options": ["bind"]})
    return spec


class Node:
    def __init__(self):
        self._standin = Standin.create(CARDS, DRIVER_LIBRARIES)
        for _ in range(2):
            self._standin.add("v100")

    def give_work(self, index, pod_uid):
        """Have a card work for a running pod's processes."""
        pattern = f"**/*pod{pod_uid.replace('-', '_')}.slice/*/cgroup.procs"
        files = Path("/sys/fs/cgroup").glob(pattern)
        self._standin.gpus[index].run(
            "memory", [int(pid) for file in files for pid in file.read_text().split()]
        )

    def settings(self):
        return [tuple(settings) for settings in self._standin.settings()]

    def writes(self, index):
        return [write.call for write in self._standin.gpus[index].writes()]

    def journal(self):
        return [file.name for file in RUNTIME_DIR.glob("journal/*")]

    def set_toolkit_ready(self, ready):
        shell(f"{'touch' if ready else 'rm'} {TOOLKIT_READY}")

    def driver_is_loaded(self):
        """By any process but this one."""
        return bool(shell(f"grep -ls {LIBRARY_NAME} /proc/[0-9]*/maps | grep -v /{os.getpid()}/ || true"))

    def lock_is_taken(self):
        return subprocess.run(["flock", "--nonblock", RUNTIME_DIR / "lock", "true"]).returncode != 0

    def daemon_pid(self):
        return int((RUNTIME_DIR / "lock").read_text())

    def capabilities(self):
        return int(self._of_daemon("status").split("CapEff:")[1].split()[0], 16)

    def kill_container(self):
        """SIGKILL the daemon with all else in its container, as the kernel does when memory runs out."""
        cgroup = self._of_daemon("cgroup").strip().removeprefix("0::")
        Path(f"/sys/fs/cgroup{cgroup}/cgroup.kill").write_text("1")

    def log(self):
        return shell(
            "journalctl --lines 40 --unit kubelet --unit containerd; tail -n 40 /var/log/pods/*/*/* || true"
        )

    def _of_daemon(self, file):
        return Path(f"/proc/{self.daemon_pid()}/{file}").read_text()


def main():
    shell(BOOT)
    Path("/etc/cni/net.d/pods.conf").write_text(json.dumps(NETWORK))
    Path("/etc/containerd/config.toml").write_text(CONTAINERD)
    Path("/etc/nvidia.json").write_text(json.dumps(nvidia_runtime_spec()))
    Path("/etc/kubelet.json").write_text(json.dumps(KUBELET))
    server = SimpleXMLRPCServer(("10.0.2.15", PORT), logRequests=False, allow_none=True)
    server.register_instance(Node())
    shell(START)
    print("the node has started", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
