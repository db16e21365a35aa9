"""Renders the Helm chart, and plays the kubelet for what it rendered."""

import base64
import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rig import BINARY, ROOT, Proxy, Rig, http, until

CHART = ROOT / "charts/mcp-sidecar"
RELEASE, NAMESPACE = "tools", "agents"

# Kubernetes objects by kind and name.
Objects = dict[tuple[str, str], Any]


def run(*argv: str | Path, stdin: str = "") -> str:
    """A command's output. A failure raises an AssertionError with all that it said."""
    done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def every_option(shape: str) -> list[str]:
    return [f"--values={CHART}/ci/{name}-values.yaml" for name in ("common", shape)]


def template(*flags: str, values: Any = None, chart: Path = CHART) -> str:
    return run(
        "helm", "template", RELEASE, chart, "-n", NAMESPACE, *flags, "--values=-", stdin=json.dumps(values or {})
    )


def render(*flags: str, values: Any = None, chart: Path = CHART) -> Objects:
    documents = yaml.safe_load_all(template(*flags, values=values, chart=chart))
    return {(it["kind"], it["metadata"]["name"]): it for it in documents if it}


def only(objects: Objects, kind: str) -> Any:
    [found] = (it for it in objects.values() if it["kind"] == kind)
    return found


def contents(source: Any) -> dict[str, str]:
    """What a ConfigMap or a Secret holds."""
    decode = (lambda text: base64.b64decode(text).decode()) if source["kind"] == "Secret" else str
    return {key: decode(value) for key, value in source.get("data", {}).items()} | dict(source.get("stringData", {}))


class Pod:
    """The rendered proxy container as a plain process, with its mounts moved into the rig's folder."""

    def __init__(self, rig: Rig, objects: Objects) -> None:
        self.rig, self.objects = rig, objects
        self.spec = only(objects, "Deployment")["spec"]["template"]["spec"]
        containers = self.spec.get("initContainers", []) + self.spec["containers"]
        [self.container] = (it for it in containers if it["name"] == "mcp-sidecar")
        self.ports = {it["name"]: it["containerPort"] for it in self.container["ports"]}
        self.syncs = 0

    def localize(self, text: str) -> str:
        mounts = "|".join(re.escape(it["mountPath"]) for it in self.container["volumeMounts"])
        moved = re.sub(rf"(?<![\w/])({mounts})\b", rf"{self.rig.folder}/root\1", text)
        return moved.replace("0.0.0.0", "127.0.0.1")

    def sync(self, objects: Objects) -> None:
        """Fills the volumes as the kubelet does: a new folder each time, and one symlink swapped."""
        self.syncs += 1
        volumes = {it["name"]: it for it in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount, "the kubelet would never update it"
            folder, version = Path(self.localize(mount["mountPath"])), f"..{self.syncs}"
            folder.mkdir(parents=True, exist_ok=True)
            match volumes[mount["name"]]:
                case {"configMap": {"name": name}}:
                    files = contents(objects["ConfigMap", name])
                case {"secret": {"secretName": name}}:
                    files = contents(objects["Secret", name])
                case _:
                    continue
            (folder / version).mkdir()
            for name, text in files.items():
                (folder / version / name).write_text(self.localize(text))
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(f"..data/{name}")
            (folder / "..next").symlink_to(version)
            (folder / "..next").replace(folder / "..data")

    def environment(self) -> Mapping[str, str]:
        env: dict[str, str] = {}
        for source in self.container.get("envFrom", []):
            env |= contents(self.objects["Secret", source["secretRef"]["name"]])
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    env[variable["name"]] = contents(self.objects["Secret", name])[key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    env[variable["name"]] = "127.0.0.1"
                case _:
                    env[variable["name"]] = self.localize(variable["value"])
        return env

    def probe(self, name: str) -> int:
        request = self.container[f"{name}Probe"]["httpGet"]
        port = self.ports[request["port"]]
        # The kubelet names the pod's address, which is no allowed host.
        return http("GET", f"http://127.0.0.1:{port}{request['path']}", headers={"Host": f"pod.invalid:{port}"})[0]

    def spawn(self) -> subprocess.Popen[bytes]:
        self.sync(self.objects)
        return self.rig.spawn("pod", [BINARY, *self.container["args"]], env=self.environment())

    def start(self) -> Proxy:
        process, env = self.spawn(), self.environment()
        until(lambda: process.poll() is not None or self.probe("startup") == 200, "the startup probe")
        assert process.poll() is None, (self.rig.folder / "pod.log").read_text()
        port = int(env["MCP_SIDECAR_LISTEN"].rpartition(":")[2])
        return Proxy(process, Path(env["MCP_SIDECAR_CONFIG"]), port, self.ports["mcp-ops"])
