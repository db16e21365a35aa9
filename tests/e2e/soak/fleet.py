"""Replicas that share a PostgreSQL store behind nginx, and what goes wrong with them."""

import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from random import Random
from time import monotonic, sleep
from typing import Any

from load.backends import HttpBackend, stdio_entry
from rig import Proxy, Rig, free_port, until
from rig.balancer import start_balancer
from rig.postgres import FAST, IMMEDIATE, Postgres

from .stage import Server, Servers

REPLICAS = 3
JOURNAL = "journal"
# The seconds that replicas are given to find their database again, and to write what they have kept back.
RECOVERY = 3
# Users keep moving, and processes are dear to start, so a replica has one for all of them.
SERVERS: Servers = {
    "stdio-legacy": Server("stdio", "legacy", "shared"),
    "http-legacy": Server("http", "legacy", "thread"),
    "http-modern": Server("http", "modern", "user"),
}


class Fleet:
    def __init__(self, rig: Rig, database: Postgres, workers: int, more_entries: Mapping[str, Any] = {}) -> None:
        self.rig, self.database, self.journal = rig, database, rig.folder / JOURNAL
        # What the next replica is started with.
        self.env = {"MCP_SIDECAR_STORE": database.url, "MCP_SIDECAR_STATE_KEY": "0123456789abcdef" * 4}
        entries: dict[str, dict[str, Any]] = dict(more_entries)
        for name, server in SERVERS.items():
            arguments = [name, server.era, f"--journal={self.journal}", "--destructive"]
            entry = HttpBackend(rig, *arguments).entry() if server.transport == "http" else stdio_entry(*arguments)
            entries[name] = entry | {"isolation": server.isolation}
        self.config = {"mcpServers": entries, "sidecar": {"workers": workers, "stateName": "soak"}}
        # The port that has been unused the longest comes first.
        self.spare_ports = [free_port() for _ in range(REPLICAS + 2)]
        self.port = start_balancer(rig, self.spare_ports)
        self.replicas: list[Proxy] = []
        self.started = 0
        # From when until when a replica may have been without the database.
        self.outages: list[tuple[float, float]] = []
        for _ in range(REPLICAS):
            self.add()

    def add(self, port: int | None = None) -> Proxy:
        """Starts a replica with an empty state folder, as a new pod has."""
        self.started += 1
        port = port or self.spare_ports[0]
        self.spare_ports.remove(port)
        self.replicas.append(self.rig.proxy(self.config, self.env, f"replica-{self.started}", port))
        return self.replicas[-1]

    def remove(self, replica: Proxy, how: signal.Signals = signal.SIGTERM) -> None:
        replica.process.send_signal(how)
        self.await_exit(replica, how)

    def await_exit(self, replica: Proxy, how: signal.Signals = signal.SIGTERM) -> None:
        assert replica.process.wait(60) == (0 if how == signal.SIGTERM else -how)
        self.replicas.remove(replica)
        self.spare_ports.append(replica.port)

    def busy_replica(self, random: Random) -> Proxy:
        def pick() -> Proxy | None:
            replica = random.choice(self.replicas)
            return replica if replica.metric("mcp_sidecar_calls_in_flight") else None

        return until(pick, "a call in flight")

    def is_settled(self) -> bool:
        """Whether each replica counts just the living ones, and has no call."""
        return all(
            replica.metric("mcp_sidecar_replicas") == REPLICAS and not replica.metric("mcp_sidecar_calls_in_flight")
            for replica in self.replicas
        )

    def stdio_servers(self, having: str = "") -> list[str]:
        """The ids of those that are running with this in their arguments, even if their replica is not."""
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                arguments = path.read_bytes()
                if bytes(self.journal) in arguments and having.encode() in arguments and b"--port" not in arguments:
                    found.append(path.parent.name)
        return found


Fault = Callable[[Fleet, Random], None]


def kill_and_restart(fleet: Fleet, random: Random) -> None:
    """The successor has the same address, as a restarted container does."""
    fleet.remove(victim := fleet.busy_replica(random), signal.SIGKILL)
    fleet.add(victim.port)


def kill_and_replace(fleet: Fleet, random: Random) -> None:
    """The successor has another address, so the victim's lease has to run out."""
    fleet.remove(fleet.busy_replica(random), signal.SIGKILL)
    fleet.add()


def scale_out_and_in(fleet: Fleet, random: Random) -> None:
    added = fleet.add()
    until(lambda: added.metric("mcp_sidecar_tool_calls_total"), "the new replica to get a user")
    fleet.remove(random.choice(fleet.replicas))


def roll(fleet: Fleet, _: Random) -> None:
    for old in list(fleet.replicas):
        fleet.add()
        until(lambda: any(it.metric("mcp_sidecar_calls_in_flight") for it in fleet.replicas), "a call in flight")
        fleet.remove(old)


def _interrupt_database(fleet: Fleet, random: Random, mode: signal.Signals) -> None:
    began = monotonic()
    fleet.database.stop(mode)
    # Now and then the outage outlasts the replicas' leases.
    sleep(random.choices([0, 1, 6], [3, 2, 1])[0])
    fleet.database.start()
    fleet.outages.append((began, monotonic() + RECOVERY))


def restart_database(fleet: Fleet, random: Random) -> None:
    _interrupt_database(fleet, random, FAST)


def crash_database(fleet: Fleet, random: Random) -> None:
    _interrupt_database(fleet, random, IMMEDIATE)


# Each lane comes with the range of its pauses, in seconds. Lanes overlap.
LANES: list[tuple[list[Fault], tuple[float, float]]] = [
    ([kill_and_restart, kill_and_replace, scale_out_and_in, roll], (1, 5)),
    ([restart_database, crash_database], (4, 16)),
]
