"""A real Kubernetes API server on loopback. It admits and stores objects; `node` adds what runs them."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kubernetes.chart import NAMESPACE, run
from rig import E2E, Rig, free_port, until

TOKEN = "token-for-tests"


@dataclass
class Cluster:
    kubeconfig: Path
    # The command that runs another in the API server's network, if that isn't the test's own.
    enter: Sequence[str] = ()

    def kubectl_command(self, *args: str | Path) -> list[str | Path]:
        cache = f"--cache-dir={self.kubeconfig.parent}/cache"
        return [*self.enter, "kubectl", f"--kubeconfig={self.kubeconfig}", cache, "-n", NAMESPACE, *args]

    def kubectl(self, *args: str | Path, stdin: str = "") -> str:
        return run(*self.kubectl_command(*args), stdin=stdin)

    def helm(self, *args: str | Path) -> str:
        cache = f"KUBECACHEDIR={self.kubeconfig.parent}/cache"
        return run(*self.enter, "env", cache, "helm", f"--kubeconfig={self.kubeconfig}", "-n", NAMESPACE, *args)

    def admit(self, manifests: str) -> str:
        """Unlike Helm's own dry run, this fails on an unknown field and on a Pod Security warning."""
        return self.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=manifests)


def start_cluster(rig: Rig, enter: Sequence[str] = ()) -> Cluster:
    """A cluster with one `restricted` namespace and the Prometheus operator's kinds."""
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    clients = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    peers = [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    rig.spawn("etcd", [*enter, "etcd", "--data-dir=etcd", *clients, *peers])

    key, certificate = rig.folder / "key.pem", rig.folder / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate)
    (rig.folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        # No DNS server knows a node's name.
        "kubelet-preferred-address-types": "InternalIP",
    }
    options = [f"--{name}={value}" for name, value in flags.items()]
    server = rig.spawn("apiserver", [*enter, "kube-apiserver", *options])

    cluster = Cluster(rig.folder / "kubeconfig", enter)
    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "admin", "user": {"token": TOKEN}}],
    }
    cluster.kubeconfig.touch(0o600)
    cluster.kubeconfig.write_text(json.dumps(kubeconfig))

    def is_ready() -> bool:
        assert server.poll() is None, (rig.folder / "apiserver.log").read_text()
        return subprocess.run(cluster.kubectl_command("get", "--raw=/readyz"), capture_output=True).returncode == 0

    until(is_ready, "the API server", seconds=120)
    cluster.kubectl("create", "--validate=false", "-f", E2E / "kubernetes/cluster.yaml")
    # `kubectl wait` fails on a definition that has no conditions yet.
    established = 'jsonpath={.items[*].status.conditions[?(@.type=="Established")].status}'
    until(lambda: cluster.kubectl("get", "crd", "-o", established) == "True True", "the custom kinds")
    return cluster
