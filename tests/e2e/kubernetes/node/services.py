"""Starts the programs of a one-node cluster: the control plane, containerd and the kubelet."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from kubernetes.cluster import Cluster, start_cluster
from kubernetes.node import images
from kubernetes.node.images import DEBIAN
from kubernetes.node.namespaces import NODE_ADDRESS, NODE_NAME
from rig import Rig, until

NODE = Path(__file__).resolve().parent
# They are loaded into containerd, and never pulled.
PROXY_IMAGE, BUSYBOX_IMAGE = "images.test/mcp-sidecar:1", "images.test/busybox:1"


def start(rig: Rig, enter: Sequence[str]) -> Cluster:
    """Runs each program behind `enter`. There is no scheduler, so a pod must name the node."""
    start_containerd(rig, enter)
    load_images(enter)
    cluster = start_cluster(rig, enter)
    kubeconfig = f"--kubeconfig={cluster.kubeconfig}"

    controllers = ["--controllers=deployment,replicaset,serviceaccount", "--leader-elect=false", "--secure-port=0"]
    rig.spawn("controllers", [*enter, "kube-controller-manager", kubeconfig, *controllers])
    rig.spawn("kubelet", [*enter, "kubelet", kubeconfig, f"--config={NODE}/kubelet.yaml", f"--node-ip={NODE_ADDRESS}"])
    cluster.kubectl("wait", f"node/{NODE_NAME}", "--for=create", "--timeout=100s")
    cluster.kubectl("wait", f"node/{NODE_NAME}", "--for=condition=Ready", "--timeout=100s")
    cluster.kubectl("wait", "serviceaccount/default", "--for=create", "--timeout=100s")
    return cluster


def start_containerd(rig: Rig, enter: Sequence[str]) -> None:
    config = rig.folder / "containerd.toml"
    template = Template((NODE / config.name).read_text())
    config.write_text(template.substitute(DEBIAN=DEBIAN, NODE=NODE, PAUSE_IMAGE=BUSYBOX_IMAGE))
    path = f"PATH={DEBIAN}/usr/bin:{DEBIAN}/usr/sbin:{os.environ['PATH']}"
    rig.spawn("containerd", [*enter, "env", path, DEBIAN / "usr/bin/containerd", f"--config={config}"])
    until(lambda: subprocess.run(ctr(enter, "version"), capture_output=True).returncode == 0, "containerd")


def load_images(enter: Sequence[str]) -> None:
    for name, build in {PROXY_IMAGE: images.minimal, BUSYBOX_IMAGE: images.busybox}.items():
        with TemporaryDirectory() as folder:
            archive = build(Path(folder)).archive(name)
        subprocess.run(ctr(enter, "images", "import", "-"), input=archive, check=True, timeout=120)


def ctr(enter: Sequence[str], *args: str) -> list[str | Path]:
    return [*enter, DEBIAN / "usr/bin/ctr", "--namespace=k8s.io", *args]
