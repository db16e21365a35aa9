"""A new user's home folder, with projects and an MCP client's config file."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clients.windows.client import Client
from clients.windows.processes import memory_of_descendants
from packages.registry import LAUNCHERS_PATH
from rig import BINARY, until


@dataclass(frozen=True)
class Server:
    name: str
    command: Sequence[str]
    tool: str
    arguments: Mapping[str, Any]
    # The reply must contain this. `{project}` stands for the name of the window's folder.
    expected: str


class Laptop:
    def __init__(self, home: Path, servers: Sequence[Server], projects: set[str]) -> None:
        self.home, self.client_config, self.clients = home, home / ".claude.json", ExitStack()
        self.other_processes = set(memory_of_descendants())
        # Nothing else is inherited, so the XDG folders all default to this home.
        self.env = {"HOME": str(home), "PATH": LAUNCHERS_PATH, "MCP_SIDECAR_RUNTIME_DIR": str(home / "run")}
        entries = {server.name: {"command": server.command[0], "args": server.command[1:]} for server in servers}
        self.client_config.write_text(json.dumps({"mcpServers": entries}))
        for project in projects:
            self._run("git", "init", "--initial-branch", project, project)

    def import_servers(self, flags: Sequence[str]) -> None:
        self._run(BINARY, "import", "--yes", *flags, self.client_config)

    def start(self, server: str, project: str) -> Client:
        """Runs whatever the client's config names, in the project's folder, as a client would."""
        entry = json.loads(self.client_config.read_text())["mcpServers"][server]
        process = subprocess.Popen(
            [entry["command"], *entry["args"]],
            cwd=self.home / project,
            env=self.env | entry.get("env", {}),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        return self.clients.enter_context(closing(Client(process)))

    def save_lists(self, server: str, project: str) -> None:
        """Opens and closes a window. The first in a project must start its server to list it, and keeps it a while."""
        with closing(self.start(server, project)) as client:
            client.greet_and_list()

    def installed_versions(self) -> list[str]:
        """The version of each package that the background proxy has installed so far."""
        records = self.home.glob(".local/state/mcp-sidecar/installs/*/latest.json")
        trees = [json.loads(record.read_text())["current"] for record in records]
        return [tree["version"] for tree in trees if tree]

    def quit_everything(self) -> None:
        """Closes the windows and stops the proxy, so that no process is left to spoil the next measurement."""
        self.clients.close()
        # There is no proxy to stop if the servers were never imported.
        subprocess.run([BINARY, "stop"], env=self.env, capture_output=True)
        until(lambda: set(memory_of_descendants()) <= self.other_processes, "every process to end")

    def _run(self, *argv: str | Path) -> None:
        done = subprocess.run(argv, cwd=self.home, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def new_laptop(servers: Sequence[Server], projects: set[str]) -> Iterator[Laptop]:
    # The path of a Unix socket must be short, and the usual temporary folder's may not be.
    with TemporaryDirectory(dir="/tmp") as home:
        laptop = Laptop(Path(home), servers, projects)
        try:
            yield laptop
        finally:
            laptop.quit_everything()
