"""A real Kubernetes control plane, for tests and benchmarks that run under tests/system/isolated."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

from testbed.daemon import CHECKOUT, wait_until
from testbed.needs import need

TOOLS = CHECKOUT / ".cache/kubernetes"
PROGRAMS = TOOLS / "conda/bin"
CHART = CHECKOUT / "packaging/chart"
IMAGE = "localhost/dvfsd"
NODE = "gpu-node"
# The API's address as a service. QEMU shows this machine's loopback to its guest at the same address, so pods
# reach the API with no kube-proxy.
SERVICE_NETWORK, SERVICE_IP, PORT = "10.0.2.0/24", "10.0.2.1", 443
ETCD_URL = "http://127.0.0.1:2379"
PATIENCE_S = 120
USERS = {"admin": "system:masters", f"system:node:{NODE}": "system:nodes"}


def need_isolation():
    need(Path("/run/dvfsd-tests-are-isolated").exists(), "needs the namespaces of `make test-kubernetes`")


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} exited with {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.certificate, self._key = folder / "tls.crt", folder / "tls.key"
        self._tokens = {user: secrets.token_hex() for user in USERS}
        self._processes = {}
        output(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=kubernetes"),
            *("-addext", f"subjectAltName=IP:127.0.0.1,IP:{SERVICE_IP}"),
            *("-keyout", self._key, "-out", self.certificate),
        )
        lines = (f"{self._tokens[user]},{user},{user},{group}\n" for user, group in USERS.items())
        (folder / "tokens.csv").write_text("".join(lines))
        self.admin = folder / "admin.json"
        self.admin.write_text(self.kubeconfig("admin", "127.0.0.1", self.certificate))
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(self.admin)}

    def kubeconfig(self, user, host, certificate):
        cluster = {"server": f"https://{host}:{PORT}", "certificate-authority": str(certificate)}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": self._tokens[user]}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )

    def start(self):
        client_url = {"listen-client-urls": ETCD_URL, "advertise-client-urls": ETCD_URL}
        storage = {"data-dir": self.folder / "etcd", "unsafe-no-fsync": "true"}
        self._start("etcd", client_url | storage | {"listen-peer-urls": "http://127.0.0.1:2380"})
        self.start_api()
        client = {"kubeconfig": self.admin, "leader-elect": "false", "secure-port": 0}
        controllers = "daemonset,garbagecollector,root-ca-cert-publisher,serviceaccount"
        self._start(
            "kube-controller-manager", client | {"controllers": controllers, "root-ca-file": self.certificate}
        )
        self._start("kube-scheduler", client)
        for namespace in ("default", "dvfsd"):
            self.add_namespace(namespace)

    def start_api(self):
        flags = {
            "etcd-servers": ETCD_URL,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": PORT,
            "endpoint-reconciler-type": "none",
            "authorization-mode": "Node,RBAC",
            "token-auth-file": self.folder / "tokens.csv",
            "allow-privileged": "true",
            "disable-admission-plugins": "TaintNodesByCondition",  # No controller here lifts those taints.
            "service-cluster-ip-range": SERVICE_NETWORK,
            "service-account-issuer": "dvfsd-tests",
            "service-account-key-file": self._key,
            "service-account-signing-key-file": self._key,
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self._key,
        }
        self._start("kube-apiserver", flags)
        log = self.folder / "kube-apiserver.log"
        wait_until(
            lambda: self.succeeds("get", "--raw", "/readyz"), PATIENCE_S, lambda: log.read_text()[-5000:]
        )

    def stop(self, *programs):
        for program in programs or list(self._processes):
            process = self._processes.pop(program)
            process.kill()
            process.wait()

    def kubectl(self, *words, stdin=None):
        return output(PROGRAMS / "kubectl", *words, env=self._env, input=stdin)

    def succeeds(self, *words):
        return self._try_kubectl(*words).returncode == 0

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def apply(self, kind, metadata, api_version="v1", **fields):
        document = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
        return json.loads(self.kubectl("apply", "--filename=-", "--output=json", stdin=json.dumps(document)))

    def add_namespace(self, name):
        self.apply("Namespace", {"name": name})
        wait_until(lambda: self.succeeds("get", "serviceaccount", "default", "-n", name), PATIENCE_S)

    def add_pod(self, name, annotations=None, *, namespace="default", labels=None, node=NODE, **spec):
        """Return the new pod's UID."""
        metadata = {"name": name, "namespace": namespace, "annotations": annotations, "labels": labels}
        spec |= {"nodeName": node, "containers": [{"name": "work", "image": "localhost/sleep:1"}]}
        return self.apply("Pod", metadata, spec=spec)["metadata"]["uid"]

    def bind(self, pod):
        """Give a pod its node, as a scheduler does."""
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": NODE}}
        self.kubectl("create", "--filename=-", stdin=json.dumps(binding))

    def helm(self, *words, values=None):
        given = ("--values", "-") if values else ()
        command = (PROGRAMS / "helm", "--namespace", "dvfsd", *words, *given)
        return output(*command, env=self._env, input=json.dumps(values))

    def install(self, **values):
        """Install or upgrade the chart, and give it the RuntimeClass that the GPU Operator would have."""
        self.apply("RuntimeClass", {"name": "nvidia"}, "node.k8s.io/v1", handler="nvidia")
        self.helm("upgrade", "--install", "dvfsd", CHART, values={"image": {"repository": IMAGE}, **values})
        # Until its controller has seen the new DaemonSet, a deleted pod would be replaced by one of the old.
        wait_until(self._controller_is_current, PATIENCE_S)

    def daemon_set(self):
        return self.get("daemonset", "dvfsd", "-n", "dvfsd")

    def daemon_pods(self):
        return self.get("pods", "-n", "dvfsd")["items"]

    def try_in_daemon(self, *command):
        """The output of a command in dvfsd's pod, or None if it failed."""
        done = self._try_kubectl("-n", "dvfsd", "exec", "daemonset/dvfsd", "--", *command)
        print(done.stderr, end="")
        return None if done.returncode else done.stdout

    def _try_kubectl(self, *words):
        return subprocess.run([PROGRAMS / "kubectl", *words], env=self._env, capture_output=True, text=True)

    def _controller_is_current(self):
        daemon_set = self.daemon_set()
        return daemon_set["status"].get("observedGeneration") == daemon_set["metadata"]["generation"]

    def _start(self, program, flags):
        command = [PROGRAMS / program, *(f"--{name}={value}" for name, value in flags.items())]
        with (self.folder / f"{program}.log").open("ab") as log:
            self._processes[program] = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)


@contextmanager
def running_cluster(folder):
    need_isolation()
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
