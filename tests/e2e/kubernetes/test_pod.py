"""A real kubelet runs the chart's sidecar pod, from its start to its shutdown."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from kubernetes.chart import CHART, RELEASE
from kubernetes.cluster import Cluster
from kubernetes.node import namespaces, services
from kubernetes.node.namespaces import NODE_ADDRESS, NODE_NAME
from kubernetes.node.services import BUSYBOX_IMAGE, NODE, PROXY_IMAGE
from rig import DEMO, Rig, until

PROXY, APP = "mcp-sidecar", "app"
REMOTE_PORT = "8000"
REMOTE = {
    "url": f"http://{NODE_ADDRESS}:{REMOTE_PORT}/mcp",
    "headers": {"Authorization": "Bearer ${file:/secrets/remote/token}"},
    "required": True,
}


@pytest.fixture
def cluster(rig: Rig) -> Iterator[Cluster]:
    if reason := namespaces.why_unavailable():
        pytest.skip(f"a node runs only in namespaces of its own, which take root, and none can be made here: {reason}")
    try:
        with namespaces.created(rig) as enter:
            yield services.start(rig, enter)
    finally:
        # Pytest shows this if the test fails.
        for log in sorted(rig.folder.glob("*.log")):
            print(f"--- {log}", *log.read_text(errors="replace").splitlines()[-30:], sep="\n")


def deploy(rig: Rig, cluster: Cluster, servers: dict[str, Any]) -> None:
    """Installs or upgrades the release. The pod's probes, volumes and security settings are the chart's defaults."""
    repository, tag = PROXY_IMAGE.split(":")
    script = (NODE / "app.sh").read_text()
    app = {"name": APP, "image": BUSYBOX_IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]}
    values = {
        "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
        "podSpec": {"nodeName": NODE_NAME},
        "sidecar": {"containers": [app]},
        "secretFiles": ["remote"],
        "config": {"mcpServers": servers},
    }
    (rig.folder / "values.json").write_text(json.dumps(values))
    cluster.helm("upgrade", "--install", RELEASE, CHART, "--values", rig.folder / "values.json")


def set_token(cluster: Cluster, token: str) -> None:
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "remote"}, "stringData": {"token": token}}
    cluster.kubectl("apply", "-f", "-", stdin=json.dumps(secret))


@dataclass
class Pod:
    """The cluster's only pod, as `kubectl` shows it."""

    rig: Rig
    cluster: Cluster
    name: str

    def wait(self, condition: str) -> None:
        self.cluster.kubectl("wait", self.name, f"--for={condition}", "--timeout=100s")

    def containers(self) -> dict[str, Any]:
        status = json.loads(self.cluster.kubectl("get", self.name, "-o", "json"))["status"]
        return {it["name"]: it for it in status["initContainerStatuses"] + status["containerStatuses"]}

    def has_event(self, text: str) -> bool:
        return text in self.cluster.kubectl("get", "events", "-o", "jsonpath={.items[*].message}")

    def follow(self, container: str) -> None:
        """Copies a container's log as it grows, since the kubelet deletes it with the container."""
        self.rig.spawn(container, self.cluster.kubectl_command("logs", self.name, container, "-f", "--timestamps"))

    def logged(self, container: str, text: str) -> list[str]:
        """The whole lines that have this text. Each starts with its time, in a form that sorts."""
        return [line for line in (self.rig.folder / f"{container}.log").read_text().split("\n")[:-1] if text in line]

    def replies(self, label: str) -> list[str]:
        """What the app's calls with this label got: a tool's text, or else the whole reply."""
        replies = (line.partition(f" {label}: ")[2] for line in self.logged(APP, f"Z {label}: "))
        return [json.loads(it)["result"]["content"][0]["text"] if '"result"' in it else it for it in replies]


def test_the_sidecar_starts_first_follows_its_config_and_stops_last(rig: Rig, cluster: Cluster) -> None:
    set_token(cluster, "old-token")
    deploy(rig, cluster, {"remote": REMOTE})
    pod = Pod(rig, cluster, until(lambda: cluster.kubectl("get", "pods", "-o", "name").strip(), "the pod"))

    # The app is held back for as long as the proxy lacks its required server.
    pod.wait("jsonpath={.status.initContainerStatuses[0].state.running}")
    pod.follow(PROXY)
    until(lambda: pod.has_event("Startup probe failed: HTTP probe failed with statuscode: 503"), "a failed probe")
    assert pod.containers()[APP]["state"] == {"waiting": {"reason": "PodInitializing"}}

    # Once it starts, its very first call works.
    rig.spawn("remote", [*cluster.enter, sys.executable, NODE / "remote_server.py", NODE_ADDRESS, REMOTE_PORT])
    pod.wait("condition=Ready")
    pod.follow(APP)
    assert until(lambda: pod.replies("first"), "the app's first call") == ["old-token"]

    # An upgrade edits the ConfigMap, and the same pod gains a server.
    assert "hello" not in until(lambda: pod.replies("demo"), "a call to the missing server")
    deploy(rig, cluster, {"remote": REMOTE, "demo": DEMO})
    until(lambda: "hello" in pod.replies("demo"), "the added server to answer")

    # A rotated Secret reaches the remote server, and no call has failed on the way.
    set_token(cluster, "new-token")
    until(lambda: "new-token" in pod.replies("remote"), "the new token to be sent")
    assert set(pod.replies("remote")) == {"old-token", "new-token"}

    # The proxy serves the app's last calls, and drains only after them. The finalizer keeps the pod's last status.
    cluster.kubectl("patch", pod.name, "--patch", json.dumps({"metadata": {"finalizers": ["tests.test/keep"]}}))
    cluster.kubectl("scale", f"deployment/{RELEASE}-mcp-sidecar", "--replicas=0")
    [last_call] = until(lambda: pod.logged(APP, "Z last: "), "the app's last call")
    [drain] = until(lambda: pod.logged(PROXY, '"draining"'), "the drain")
    assert pod.replies("last") == ["goodbye"]
    assert last_call < drain

    # Neither container was restarted or killed.
    pod.wait("jsonpath={.status.initContainerStatuses[0].state.terminated}")
    ends = {name: (it["restartCount"], it["state"]["terminated"]["exitCode"]) for name, it in pod.containers().items()}
    assert ends == {PROXY: (0, 0), APP: (0, 0)}
