"""Has one turn of an application played in namespaces made for it, since applications call their makers."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from clients.real.applications import Application
from clients.real.model import Seen
from rig import BINARY, E2E, TOOLS

# The network has loopback only. The PID namespace ends whatever the turn leaves running.
UNSHARE = ["/usr/bin/unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
TURN_FILE, SEEN_FILE = "turn.pickle", "seen.pickle"
TURN_SECONDS = 240
TRACEBACK_CHARS = 800

Transport = Literal["http", "stdio"]


@dataclass(frozen=True)
class Turn:
    """The model makes the calls in `script`, each a tool by the proxy's name for it, and its arguments.

    On a `first_launch` the proxy has no saved lists, and the application waits for it no longer than it does by
    default. Otherwise the lists are saved beforehand and the application is patient, so that no deadline is in play.
    """

    folder: Path
    application: Application
    transport: Transport
    servers: dict[str, Any]
    script: list[tuple[str, dict[str, Any]]]
    sidecar: Mapping[str, Any] = field(default_factory=dict)
    first_launch: bool = False

    def play(self) -> Seen:
        self.folder.mkdir(exist_ok=True)
        (self.folder / TURN_FILE).write_bytes(pickle.dumps(self))
        run_in_namespaces("clients.real.inside", self.folder, TURN_SECONDS)
        seen: Seen = pickle.loads((self.folder / SEEN_FILE).read_bytes())
        return seen


def project(folder: Path) -> Path:
    """Where the application of the turn in this folder runs, and so its one root."""
    path = folder / "home/project"
    path.mkdir(parents=True, exist_ok=True)
    return path


def run_in_namespaces(module: str, folder: Path, seconds: float) -> None:
    """Runs a module, which is given the folder and the argument for `enter_namespaces`, and must succeed."""
    env = {"PATH": SYSTEM_PATH, "E2E_TOOLS": str(TOOLS.resolve()), "MCP_SIDECAR_BIN": str(BINARY)}
    argv = [*UNSHARE, sys.executable, "-B", "-m", module, str(folder), network_namespace()]
    output = folder / "namespaces.log"
    try:
        with output.open("wb") as log:
            status = subprocess.call(
                argv, cwd=E2E, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds
            )
        assert status == 0, f"{module} failed: {output.read_text(errors='replace')[-TRACEBACK_CHARS:]}"
    finally:
        # Pytest shows this if the test fails.
        for path in sorted(folder.glob("*.log")):
            print(f"--- {path}\n{path.read_text(errors='replace')}")


def enter_namespaces(outer_network: str) -> None:
    """Exits unless `run_in_namespaces` started this process, and then brings loopback up."""
    if os.getpid() != 1 or network_namespace() == outer_network:
        sys.exit("applications run only in namespaces of their own")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def network_namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def why_no_namespaces() -> str | None:
    try:
        tried = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return None if tried.returncode == 0 else tried.stderr.strip() or "unshare failed"
