"""Builds container images from folders, since the tests have neither Docker nor a registry."""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from rig import BINARY, ROOT, TOOLS

# What `install` unpacked.
DEBIAN = TOOLS.resolve() / "debian"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass
class Image:
    root: Path
    entrypoint: list[str]
    env: dict[str, str]
    user: str

    def archive(self, name: str) -> bytes:
        """The image as `docker save` would write it."""
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as tar:
            tar.add(self.root, arcname=".")
        env = [f"{variable}={value}" for variable, value in self.env.items()]
        config = {
            "os": "linux",
            "architecture": ARCHITECTURES[platform.machine()],
            "config": {"Entrypoint": self.entrypoint, "Env": env, "User": self.user},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        members = {
            "manifest.json": json.dumps(manifest).encode(),
            "config.json": json.dumps(config).encode(),
            "layer.tar": layer.getvalue(),
        }
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, content in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return archive.getvalue()


def minimal(folder: Path) -> Image:
    """The Dockerfile's `minimal` target, gathered by the Dockerfile's own script around the binary under test."""
    dockerfile = (ROOT / "Dockerfile").read_text()
    (folder / "mcp-sidecar").symlink_to(BINARY)
    subprocess.run(["sh", "-c", dockerfile.split("ROOTFS\n")[1]], cwd=folder, check=True, umask=0o022)
    stage = dockerfile.partition("AS minimal")[2]
    instructions = dict(re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE))
    env = dict(re.findall(r"(\w+)=(/\S+)", stage))
    return Image(folder / "rootfs", json.loads(instructions["ENTRYPOINT"]), env, instructions["USER"])


def busybox(folder: Path) -> Image:
    """A shell with the usual commands. By default it only waits, so it also serves as a pod's `pause` container."""
    root = folder / "busybox"
    (root / "bin").mkdir(parents=True)
    shutil.copy(DEBIAN / "bin/busybox", root / "bin")
    # Debian's static build runs its other commands from the shell, with no links to them.
    (root / "bin/sh").symlink_to("busybox")
    return Image(root, ["busybox", "sleep", "infinity"], {"PATH": "/bin"}, "65535:65535")
