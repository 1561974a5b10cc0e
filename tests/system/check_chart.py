"""The chart on a real API server, and the daemon with the chart's own account: `make test-kubernetes`.

There is no kubelet here. A pod's process is one whose /proc/PID/cgroup has a file mounted over it.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from dvfsd.config.load import load_config
from dvfsd.config.records import Mode
from dvfsd.gpu.records import Setting
from testbed.daemon import CHECKOUT, running_daemon, wait_until
from testbed.field import CAPS_MHZ, CONTROL, cap_of, status, wait_for_cap
from testbed.kubernetes import CHART, IMAGE, NODE, PATIENCE_S, PORT, PROGRAMS, output, running_cluster
from testbed.pages import answer, vllm, web_server
from testbed.standin import Code
from tests.support.actuator import strand

ACCOUNT_DIR = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ACCOUNT = "system:serviceaccount:dvfsd:dvfsd"
DEVICE_PLUGIN, CLIENT = "nvidia.com/gpu.deploy.device-plugin", "nvidia.com/gpu.deploy.client"
WATCH = "kubernetes: {watch: true}\n"
UNKNOWN = "is not known from the Kubernetes API yet"

pytestmark = pytest.mark.timeout(4 * PATIENCE_S)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        room = {"allocatable": {"pods": "110", "cpu": "8", "memory": "8Gi"}}
        cluster.apply("Node", {"name": NODE, "labels": {DEVICE_PLUGIN: "true"}}, status=room)
        cluster.apply("Node", {"name": "cpu-node"}, status=room)
        cluster.add_namespace("research")
        cluster.install()
        ACCOUNT_DIR.mkdir(parents=True)
        (ACCOUNT_DIR / "token").write_text(cluster.kubectl("create", "token", "dvfsd", "-n", "dvfsd"))
        (ACCOUNT_DIR / "namespace").write_text("dvfsd")
        (ACCOUNT_DIR / "ca.crt").symlink_to(cluster.certificate)
        yield cluster


@pytest.fixture
def pod_on(standin, tmp_path):
    """Adds a card that works for the pod of this UID."""
    processes = []

    def add(uid):
        processes.append(process := subprocess.Popen(["sleep", "infinity"]))
        (tmp_path / uid).write_text(f"0::/../../../burstable/pod{uid}/{'c' * 64}\n")
        output("mount", "--bind", tmp_path / uid, f"/proc/{process.pid}/cgroup")
        gpu = standin.add("v100")
        gpu.run("memory", [process.pid])
        return gpu

    yield add
    for process in processes:
        process.kill()
        process.wait()


@contextmanager
def watching(folder, config=""):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(PORT)}
    with running_daemon(folder, CONTROL + WATCH + config, env=env | {"DVFSD_NODE_NAME": NODE}) as daemon:
        yield daemon


def wait_for_hold(daemon, gpu, why):
    daemon.wait_until(lambda: why in status(daemon, gpu).reason and not cap_of(gpu), PATIENCE_S)


def rendered(cluster, **values):
    text = cluster.helm("template", "dvfsd", CHART, values={"image": {"repository": IMAGE}, **values})
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def nodes_with_a_daemon(cluster):
    return [pod["spec"].get("nodeName") for pod in cluster.daemon_pods()]


def test_as_installed_it_observes_on_gpu_nodes_with_no_capability(cluster, tmp_path):
    wait_until(lambda: nodes_with_a_daemon(cluster) == [NODE], PATIENCE_S)
    [container] = cluster.daemon_pods()[0]["spec"]["containers"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert not container["securityContext"].get("privileged")
    (tmp_path / "config").write_text(cluster.get("configmap", "dvfsd", "-n", "dvfsd")["data"]["config.yaml"])
    config = load_config(tmp_path / "config")
    assert (config.mode, config.kubernetes.watch) == (Mode.OBSERVE, True)


def test_its_account_can_only_list_and_watch_pods(cluster):
    def rights(user):
        table = cluster.kubectl("auth", "can-i", "--list", "--no-headers", "-n", "dvfsd", "--as", user)
        return {" ".join(line.split()) for line in table.splitlines()}

    assert rights(ACCOUNT) - rights("system:serviceaccount:dvfsd:default") == {"pods [] [] [list watch]"}


@pytest.mark.parametrize(
    "config", [{"mode": "Control"}, {"gpus": [{"match": {"index": 0}, "mode": "control"}]}]
)
def test_control_of_any_gpu_adds_one_capability(cluster, config):
    [container] = rendered(cluster, config=config)["DaemonSet", "dvfsd"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_ADMIN"]}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("--set=mode=control", "mode"),
        ("--set=podMonitor.enable=true", "enable"),
        ("--set-string=privileged=false", "privileged"),
        ("--set-json=image.tag=1.10", "tag"),
        (f"--set=image.repository={IMAGE}:1.0", "repository"),
        ("--set=config.listen=127.0.0.1:19480", "config.listen"),
        ("--set=config.state_dir=null", "state_dir"),
        ("--set=image.digest=abc", "digest"),
        ("--set=config.mode=contrl", "mode"),
        ("--set=config.slowdown_buget=5%", "slowdown_buget"),
        ("--set=config.slowdown_budget=5", "slowdown_budget"),
        ("--set=config.slowdown_budget=150%", "slowdown_budget"),
        ("--set=config.fixed_clocks_mhz.memry=1200", "memry"),
        ("--set=config.fixed_clocks_mhz.memory=12", "memory"),
        ("--set=config.jobs.opt_in=maybe", "opt_in"),
        ("--set=config.gpus[0].mode=control", "match"),
        ("--set=config.servers[0].url=http://localhost:8000", "time_per_token"),
        ('--set-json=config.servers=[{"url": "http://localhost", "time_per_token": {"p99": "soon"}}]', "p99"),
        ('--set-json=config.schedules=[{"name": "night", "start": "25:00"}]', "start"),
        ('--set-json=config.schedules={"name": "night", "start": "22:00", "end": "22:00"}', "no length"),
        ('--set-json=config.schedules=[{"name": "night"}, {"name": "night"}]', "repeated"),
        ("--set=config.jobs.min_slowdown_budget=30%", "min_slowdown_budget"),
    ],
)
def test_a_value_that_would_be_ignored_or_misread_is_refused_by_name(setting, named):
    command = [PROGRAMS / "helm", "template", CHART, "--set=image.repository=registry:5000/dvfsd"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    refused = subprocess.run([*command, setting], capture_output=True, text=True)
    assert refused.returncode == 1
    assert named in refused.stderr.partition("Error:")[2]


def test_a_configuration_that_dvfsd_reads_is_not_refused(cluster, tmp_path):
    lenient = (
        "Policy: Fixed\ngpus: {match: {index: 0}, tune_graphics: 'yes'}\nhost_watts_per_gpu: 300 W\njobs:"
    )
    measure_only = "jobs: {rules: [{partition: batch, slowdown_of: run_time}]}"
    targets = "servers: {url: 'http://localhost', time_per_token: 25ms, time_to_first_token: {p99: 500ms}}"
    released = (CHECKOUT / "tests/data/released/config.yaml").read_text()
    for text in (lenient, measure_only, targets, released):
        config = yaml.safe_load(text) | {"listen": "0.0.0.0:19480"}
        written = rendered(cluster, config=config)["ConfigMap", "dvfsd"]["data"]["config.yaml"]
        (tmp_path / "config").write_text(written)
        load_config(tmp_path / "config")


def test_the_usual_overrides_rename_everything_that_the_chart_makes():
    values = ["fullnameOverride=energy", "nameOverride=clocks", f"image.repository={IMAGE}"]
    values += [f"{part}.enabled=true" for part in ("podMonitor", "prometheusRule", "dashboard")]
    text = output(PROGRAMS / "helm", "template", "release-one", CHART, f"--set={','.join(values)}")
    for made in filter(None, yaml.safe_load_all(text)):
        assert "energy" in made["metadata"]["name"]
        assert made["metadata"]["labels"]["app.kubernetes.io/name"] == "clocks"
    assert all("app.kubernetes.io/instance" in line for line in text.splitlines() if "release-one" in line)


@pytest.mark.parametrize("operator", [True, False])
def test_a_pod_that_observes_first_undoes_an_earlier_ones_caps(cluster, standin, operator):
    def spec(mode):
        values = {
            "gpuOperator": {"enabled": operator},
            "nodeSelector": {"gpu": "yes"},
            "config": {"mode": mode},
        }
        return rendered(cluster, **values)["DaemonSet", "dvfsd"]["spec"]["template"]["spec"]

    assert "restore" not in [each["name"] for each in spec("control").get("initContainers", [])]
    restore = spec("observe")["initContainers"][-1]
    assert restore["securityContext"]["capabilities"]["add"] == ["SYS_ADMIN"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in restore["env"]
    assert {"name": "runtime", "mountPath": "/run/dvfsd"} in restore["volumeMounts"]
    gpu, lost = standin.add("v100", "memory"), standin.add("v100", "memory")
    strand([gpu, lost], Setting(cap_mhz=900))
    lost.fail(Code.UNKNOWN)
    output(
        *restore["command"], env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    )
    assert gpu.lock_mhz is None


def test_the_usual_values_reach_the_pod_and_it_outranks_jobs_but_ends_none(cluster):
    digest, mount = f"sha256:{'0' * 64}", {"name": "keys", "mountPath": "/etc/dvfsd-keys"}
    on_linux = {"matchExpressions": [{"key": "windows", "operator": "DoesNotExist"}]}
    cluster.install(
        image={"repository": IMAGE, "digest": digest},
        affinity={
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_linux]}
            }
        },
        podLabels={"team": "energy", "app.kubernetes.io/name": "other"},
        commonLabels={"site": "north"},
        extraEnv=[{"name": "TZ", "value": "UTC"}],
        extraVolumes=[{"name": "keys", "secret": {"secretName": "dvfsd-keys"}}],
        extraVolumeMounts=[mount],
    )
    cluster.kubectl("delete", "pods", "--all", "--force", "-n", "dvfsd")
    [pod] = wait_until(cluster.daemon_pods, PATIENCE_S)
    assert "affinity" in cluster.daemon_set()["spec"]["template"]["spec"]
    cluster.install()
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    labels = {"team": "energy", "site": "north", "app.kubernetes.io/name": "dvfsd"}
    assert labels.items() <= pod["metadata"]["labels"].items()
    assert {each["image"] for each in (container, *spec["initContainers"])} == {f"{IMAGE}@{digest}"}
    assert mount in container["volumeMounts"]
    assert {"name": "TZ", "value": "UTC"} in container["env"]
    assert (spec["priority"], spec["preemptionPolicy"]) == (10**9, "Never")


def test_the_chart_carries_the_shipped_rules_and_dashboard(cluster):
    found = rendered(
        cluster, **{key: {"enabled": True} for key in ("podMonitor", "prometheusRule", "dashboard")}
    )
    shipped = {file.stem: file.read_text() for file in (CHECKOUT / "monitoring").iterdir()}
    groups = [group for name in ("rules", "alerts") for group in yaml.safe_load(shipped[name])["groups"]]
    assert found["PrometheusRule", "dvfsd"]["spec"]["groups"] == groups
    assert found["ConfigMap", "dvfsd-dashboard"]["data"] == {"dvfsd.json": shipped["dashboard"]}
    monitor, pod = found["PodMonitor", "dvfsd"]["spec"], found["DaemonSet", "dvfsd"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]


@pytest.mark.parametrize(
    ("label", "pause"), [(DEVICE_PLUGIN, "paused-for-mig-change"), (CLIENT, "paused-for-driver-upgrade")]
)
def test_the_operators_pause_evicts_the_daemon(cluster, label, pause):
    def set_label(value):
        cluster.kubectl("label", "--overwrite", "node", NODE, f"{label}={value}")

    def deleted():  # With no kubelet to confirm it, a deleted pod stays listed.
        return [pod for pod in cluster.daemon_pods() if "deletionTimestamp" in pod["metadata"]]

    def staying():
        return [pod for pod in cluster.daemon_pods() if "deletionTimestamp" not in pod["metadata"]]

    set_label("true")
    cluster.install()
    cluster.kubectl("delete", "pods", "--all", "--force", "-n", "dvfsd")
    [pod] = wait_until(lambda: nodes_with_a_daemon(cluster) == [NODE] and staying(), PATIENCE_S)
    assert pod["spec"]["nodeSelector"] == {label: "true"}
    set_label(pause)
    wait_until(lambda: deleted() and not staying(), PATIENCE_S)
    cluster.kubectl("delete", "pods", "--all", "--force", "-n", "dvfsd")
    set_label("true")
    wait_until(staying, PATIENCE_S)


def test_pods_choose_within_the_operators_limits(cluster, pod_on, tmp_path):
    plain = pod_on(cluster.add_pod("plain"))
    off = pod_on(cluster.add_pod("off", {"dvfsd/tune": "off"}))
    greedy = pod_on(cluster.add_pod("greedy", {"dvfsd/slowdown-budget": "90%"}))
    ruled = pod_on(cluster.add_pod("ruled", namespace="research", labels={"tier": "batch"}))
    mistaken = pod_on(cluster.add_pod("mistaken", {"dvfsd/slowdown-budget": "lots"}))
    elsewhere = pod_on(cluster.add_pod("elsewhere", node="cpu-node"))
    rules = "jobs: {rules: [{namespace: research, labels: {tier: batch}, slowdown_budget: 15%}]}\n"
    with watching(tmp_path, rules) as daemon:
        wait_for_cap(daemon, "memory", plain, greedy, ruled, mistaken)
        wait_for_hold(daemon, off, "its pod opted out")
        wait_for_hold(daemon, elsewhere, UNKNOWN)
        assert off.writes() == elsewhere.writes() == []
        budgets = [
            daemon.metric("dvfsd_gpu_slowdown_budget_ratio", gpu=str(gpu.index))
            for gpu in (plain, greedy, ruled, mistaken)
        ]
        assert budgets == [0.05, 0.25, 0.15, 0.05]
        assert f"Pod research/ruled: GPU {ruled.index}" in daemon.cli("status").stdout

        # Python takes this character for a line break, and the server does not escape it.
        cluster.kubectl("annotate", "pod", "mistaken", "note=one\x85two")
        cluster.kubectl("annotate", "pod", "plain", "dvfsd/tune=off")
        cluster.kubectl("annotate", "pod", "off", "dvfsd/tune-")
        wait_for_hold(daemon, plain, "opted out")
        wait_for_cap(daemon, "memory", off)
        assert daemon.log().count("pod default/mistaken") == 1
        assert daemon.stop() == 0

    report = daemon.cli("report", "--config", str(daemon.config_path), "--by", "namespace", "--json")
    assert {"default", "research"} <= {row["key"] for row in json.loads(report.stdout)["rows"]}
    assert "research/ruled" in daemon.cli("report", "--config", str(daemon.config_path), "--by", "job").stdout


def test_a_pod_on_a_gpu_gets_its_latency_target_and_one_on_none_is_not_scraped(cluster, pod_on, tmp_path):
    page, paths = vllm(), set()

    def respond(request):
        paths.add(request.path)
        page.serve(0.05, 0.005, 20)
        answer(page.render())(request)

    def add_server(name, port):
        annotations = {"time-per-token": "50ms", "metrics-port": str(port), "metrics-path": f"/{name}"}
        uid = cluster.add_pod(name, {f"dvfsd/{key}": text for key, text in annotations.items()})
        running = json.dumps({"status": {"phase": "Running", "podIP": "127.0.0.1"}})
        cluster.kubectl("patch", "pod", name, "--subresource=status", "--patch", running)
        return uid

    with web_server(respond) as url:
        add_server("without-gpu", urlsplit(url).port)
        gpu = pod_on(add_server("with-gpu", urlsplit(url).port))
        with watching(tmp_path) as daemon:
            [server] = daemon.wait_until(lambda: [each for each in daemon.status().servers if each.up])
            assert (server.gpus, server.latencies[0].target_seconds) == ((gpu.index,), 0.05)
            daemon.wait_until(lambda: cap_of(gpu) and "target" in status(daemon, gpu).reason, PATIENCE_S)
            cluster.kubectl("annotate", "pod", "with-gpu", "dvfsd/time-per-token-")
            daemon.wait_until(lambda: not daemon.status().servers)
    assert paths == {"/with-gpu"}


def test_tuning_goes_on_while_the_api_server_is_down(cluster, pod_on, tmp_path):
    known, off = pod_on(cluster.add_pod("known")), pod_on(cluster.add_pod("known-off", {"dvfsd/tune": "off"}))
    late = pod_on(cluster.add_pod("late", node=None, schedulerName="none"))
    with watching(tmp_path) as daemon:
        wait_for_cap(daemon, "memory", known)
        cluster.stop("kube-apiserver")
        daemon.wait_until(lambda: "Kubernetes API" in "".join(daemon.status().problems), PATIENCE_S)
        daemon.reload(WATCH + CONTROL.replace(str(CAPS_MHZ["memory"]), "1290"))
        daemon.wait_until(lambda: cap_of(known) == 1290)
        wait_for_hold(daemon, off, "opted out")
        wait_for_hold(daemon, late, UNKNOWN)
        assert off.writes() == late.writes() == []

        cluster.start_api()
        cluster.bind("late")
        daemon.wait_until(lambda: cap_of(late) == 1290 and not daemon.status().problems, PATIENCE_S)
        daemon.wait_for_log("the Kubernetes API answers again")
