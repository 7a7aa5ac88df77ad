"""The chart on a real API server, and a real attnd on what the chart would give its pod."""

import json
import re
from pathlib import Path

import pytest
import yaml
from cluster import Cluster
from helm_chart import (
    container_of,
    mount,
    only,
    pod_of,
    probe,
    render,
    secrets_of,
    values,
    write_secret,
)
from services import BIN, CHART, DEPLOY, Failed, run, serve

VALUE_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
KINDS = {"StatefulSet", "Service", "Secret", "ConfigMap", "NetworkPolicy", "PodDisruptionBudget"}
OPERATOR_KINDS = {"ServiceMonitor", "PrometheusRule"}
WITH_OPERATOR = "--api-versions=monitoring.coreos.com/v1"


@pytest.mark.parametrize("name", VALUE_FILES)
def test_a_value_file_is_valid_and_starts_a_server(
    cluster: Cluster, name: str, tmp_path: Path
) -> None:
    cluster.helm("lint", "--strict", CHART, values(name))
    manifests = render(cluster, WITH_OPERATOR, values(name))
    assert {manifest["kind"] for manifest in manifests} >= KINDS | OPERATOR_KINDS
    cluster.validate(*manifests, pod_of(manifests))

    secrets = secrets_of(manifests)
    write_secret(secrets[0], tmp_path / "client", ["ca.crt"])
    with serve(tmp_path, mount(pod_of(manifests)["spec"], secrets, tmp_path)) as server:
        for kind in "startup", "readiness", "liveness":
            probe(container_of(manifests), kind, server)
        stranger = [f"--server={server.address}", f"--ca={tmp_path}/client/ca.crt"]
        with pytest.raises(Failed, match="token"):
            run([BIN / "attnctl", *stranger, "status"])


def test_the_operators_objects_need_the_operator(cluster: Cluster) -> None:
    assert {manifest["kind"] for manifest in render(cluster)} == KINDS


def test_every_other_value_is_valid(cluster: Cluster, tmp_path: Path) -> None:
    manifests = render(cluster, f"--values={Path(__file__).with_name('other_values.yaml')}")
    cluster.validate(*manifests)
    assert {manifest["kind"] for manifest in manifests} == KINDS - {"Secret"} | OPERATOR_KINDS
    assert "--max-pool-bytes=68719476736" in container_of(manifests)["args"]
    assert not only(manifests, "NetworkPolicy")["spec"]["ingress"]

    # The chart's own Secret has every key that those of the operator must have.
    made = secrets_of(render(cluster))[-1]
    secrets = [made | {"metadata": {"name": name}} for name in ("certificate", "clients", "tokens")]
    write_secret(made, tmp_path / "client")
    client = [f"--ca={tmp_path}/client/ca.crt", f"--token-file={tmp_path}/client/token"]
    with serve(tmp_path, mount(pod_of(manifests)["spec"], secrets, tmp_path)) as server:
        attnctl = [str(BIN / "attnctl"), f"--server={server.address}", *client]
        with pytest.raises(Failed, match="certificate"):
            run([*attnctl, "status"])
        own = [f"--cert={tmp_path}/client/tls.crt", f"--key={tmp_path}/client/tls.key"]
        assert "cpu" in run([*attnctl, *own, "status"])


def test_the_pod_can_reach_an_mps_daemon(cluster: Cluster) -> None:
    manifests = render(cluster, values("values-nvidia.yaml"), "--set=mpsPipeDirectory=/tmp/mps")
    cluster.validate(*manifests, pod := pod_of(manifests))
    container = container_of(manifests)
    (variable,) = (each for each in container["env"] if each["name"] == "CUDA_MPS_PIPE_DIRECTORY")
    (place,) = (
        each for each in container["volumeMounts"] if each["mountPath"] == variable["value"]
    )
    (volume,) = (each for each in pod["spec"]["volumes"] if each["name"] == place["name"])
    assert (volume["hostPath"]["path"], pod["spec"]["hostIPC"]) == ("/tmp/mps", True)


def test_validation_refuses_what_is_wrong(cluster: Cluster) -> None:
    manifests = render(cluster, WITH_OPERATOR, r"--set=resources.limits.nvidia\.com/gpu=500m")
    with pytest.raises(Failed, match="must be an integer"):
        cluster.validate(only(manifests, "StatefulSet"))
    monitor = only(manifests, "ServiceMonitor")
    monitor["spec"]["endpoints"][0]["intervall"] = "5s"
    with pytest.raises(Failed, match="unknown field"):
        cluster.validate(monitor)


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("hardwareCounter=true", "hardwareCounter"),
        ("tokens.enabled=false", "allowUnauthenticated"),
        ("tls.enabled=false,tls.clientCASecret=ca", "needs tls.enabled"),
        ("options.shutdown-grace-seconds=900", "drainSeconds"),
        ("options.listen=0.0.0.0:6000", "must end in :50051"),
        ("options.metrics-listen=9464", "must end in :9464"),
    ],
)
def test_a_mistaken_value_is_refused(cluster: Cluster, setting: str, error: str) -> None:
    with pytest.raises(Failed, match=error):
        render(cluster, f"--set={setting}")


def test_only_hardware_counters_cost_the_restricted_level(cluster: Cluster) -> None:
    cluster.kubectl("create", "namespace", "strict")
    cluster.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    nvidia = ["--namespace=strict", values("values-nvidia.yaml")]
    cluster.validate(pod_of(render(cluster, *nvidia, "--set=hardwareCounters=false")))
    manifests = render(cluster, *nvidia)
    assert "--hardware-counters=auto" in container_of(manifests)["args"]
    with pytest.raises(Failed, match="PERFMON"):
        cluster.validate(pod_of(manifests))


@pytest.mark.parametrize(
    ("name", "resource", "devices", "image"),
    [
        ("values-nvidia.yaml", r"nvidia\.com/gpu", "cuda:0,cuda:1", "-cuda"),
        ("values-mi300x.yaml", r"amd\.com/gpu", "hip:0,hip:1", "-rocm"),
    ],
)
def test_the_server_must_open_each_gpu_of_its_pod(
    cluster: Cluster, name: str, resource: str, devices: str, image: str
) -> None:
    container = container_of(render(cluster, values(name), f"--set=resources.limits.{resource}=2"))
    assert f"--device={devices}" in container["args"]
    assert container["image"] == "attnd:" + run([BIN / "attnd", "--version"]).split()[1] + image


def test_an_installed_release_serves_and_survives_an_upgrade(
    cluster: Cluster, tmp_path: Path
) -> None:
    release = ["attnd", str(CHART), "--namespace=llm"]
    notes = cluster.helm("install", *release, "--create-namespace", "--set=replicas=3")
    write_secret(cluster.read("llm", "secret", "attnd-client"), tmp_path / "client")
    cluster.helm("upgrade", *release, values("values-autoscaling.yaml"))

    workload = cluster.read("llm", "statefulset", "attnd")
    assert workload["spec"]["replicas"] == 3
    scaler = cluster.read("llm", "hpa", "attnd")["spec"]
    assert scaler["behavior"]["scaleDown"]["selectPolicy"] == "Disabled"

    rules = cluster.read("llm", "prometheusrule", "attnd")["spec"]
    assert rules == yaml.safe_load((DEPLOY / "prometheus/rules.yaml").read_text())
    recorded = [rule.get("record") for rule in rules["groups"][0]["rules"]]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] in recorded
    dashboard = cluster.read("llm", "configmap", "attnd-dashboard")["data"]["attnd.json"]
    assert json.loads(dashboard) == json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    job_label = cluster.read("llm", "servicemonitor", "attnd")["spec"]["jobLabel"]
    assert (
        cluster.read("llm", "service", "attnd-headless")["metadata"]["labels"][job_label] == "attnd"
    )

    # The upgraded server, and a client that was set up from the first install's notes.
    client = dict(
        re.findall(r"(ATTND_\w+)=(\S+)", notes.replace("/etc/attnd", f"{tmp_path}/client"))
    )
    assert client["ATTND_SERVER"] == "dns:///attnd-headless.llm.svc:50051"
    secret = cluster.read("llm", "secret", "attnd-server")
    flags = mount(workload["spec"]["template"]["spec"], [secret], tmp_path)
    with serve(tmp_path, flags) as server:
        for host in ("attnd-headless.llm.svc", "attnd-2.attnd-headless.llm.svc.cluster.local"):
            here = {"ATTND_SERVER": server.address, "ATTND_CLIENT_SERVER_NAME": host}
            assert "cpu" in run([BIN / "attnctl", "status"], env=client | here)
