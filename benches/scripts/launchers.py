"""Measures real servers as installed packages, against `npx` and `uvx` with warm caches. Prints Markdown tables.

    tests/e2e/install
    cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run launchers

It needs Linux with Landlock, Python 3.11, git and 4 GiB of free memory. It takes about seven minutes, and fetches the
servers on its first run. Their registry is on loopback, so a launcher waits less for it than for a public one.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from clients.windows.laptop import Laptop, Server, new_laptop
from clients.windows.processes import memory_of_descendants
from load.usage import MIB
from packages.registry import Registry, new_registry
from published_servers import offer_servers
from rig import Proxy, Rig

MEASURED = ["memory", "files", "everything", "git", "time"]
PROJECT = "shop"
SESSIONS = 11
# Node gives memory back once it has been idle for a while.
SETTLING_SECONDS = 30
# The entries' keys. The launcher is also measured with no proxy.
ENTRIES: dict[str, dict[str, Any]] = {"launched": {"install": False}, "installed": {}}


@dataclass
class Sessions:
    """The sessions of one server that are started in one way."""

    # Opens the session of this name, makes a call, and returns a way to learn the id of its first process.
    open_one: Callable[[str], Callable[[], int]]
    milliseconds: list[float] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)

    def add(self) -> None:
        began = time.perf_counter()
        pid = self.open_one(f"session{len(self.pids)}")
        self.milliseconds.append((time.perf_counter() - began) * 1000)
        self.pids.append(pid())

    def mib_each(self) -> float:
        memory = memory_of_descendants()
        pids = [pid for first in self.pids for pid in (first, *memory_of_descendants(first))]
        return sum(memory[pid]["Pss"] for pid in pids) / len(self.pids) / MIB


def open_directly(laptop: Laptop, server: Server, _name: str) -> Callable[[], int]:
    client = laptop.start(server.name, PROJECT)
    client.greet()
    client.call(server.tool, server.arguments)
    return lambda: client.process.pid


def open_by_proxy(proxy: Proxy, entry: str, server: Server, user: str) -> Callable[[], int]:
    reply = proxy.call(f"{entry}__{server.tool}", server.arguments, headers={"X-Mcp-User": user})
    assert server.expected.format(project=PROJECT) in str(reply["result"]["content"]), reply
    return lambda: int(proxy.admin("GET", f"/sessions?server={entry}&user={user}")[0]["pid"])


def start_proxy(rig: Rig, laptop: Laptop, server: Server, name: str, keys: Mapping[str, Any]) -> Proxy:
    """It has installed the package, and each entry has been called once."""
    command, *args = server.command
    entry = {"command": command, "args": args, "cwd": str(laptop.home / PROJECT), **keys}
    config = {"mcpServers": {it: entry | own for it, own in ENTRIES.items()}, "sidecar": {"discoveryWait": "60s"}}
    proxy = rig.proxy(config, name=name, inherited=laptop.env)
    for it in ENTRIES:
        open_by_proxy(proxy, it, server, "first")
    install = proxy.admin("GET", "/servers/installed")["install"]
    assert install["version"], install
    proxy.admin("DELETE", "/sessions")
    return proxy


def compare(figures: list[float], unit: str) -> str:
    *_, launched, installed = figures
    return " | ".join([*(f"{it:,.0f} {unit}" for it in figures), f"{installed / launched:.2f}"])


def measure_sessions(rig: Rig, laptop: Laptop, server: Server) -> tuple[str, str]:
    """The cells for the first reply, and those for memory."""
    laptop.save_lists(server.name, PROJECT)
    proxy = start_proxy(rig, laptop, server, "plain", {})
    ways = [Sessions(partial(open_directly, laptop, server))]
    ways += [Sessions(partial(open_by_proxy, proxy, entry, server)) for entry in ENTRIES]
    for _ in range(SESSIONS):
        for way in ways:
            way.add()
    time.sleep(SETTLING_SECONDS)
    return compare([median(it.milliseconds) for it in ways], "ms"), compare([it.mib_each() for it in ways], "MiB")


def measure_new_user(rig: Rig, laptop: Laptop, server: Server, registry: Registry) -> str:
    # A sandbox has a home of its own, without the user's settings.
    keys = {"sandbox": True, "env": registry.npm_settings | registry.uv_settings}
    proxy, cells = start_proxy(rig, laptop, server, "sandboxed", keys), []
    for entry in ENTRIES:
        registry.requests.clear()
        began = time.perf_counter()
        open_by_proxy(proxy, entry, server, "newcomer")
        cells.append(f"{len(registry.requests)} requests, {time.perf_counter() - began:.1f} s")
    return " | ".join(cells)


def main() -> None:
    replies, memory, new_users = {}, {}, {}
    with new_registry() as registry:
        servers = {server.name: server for server in offer_servers(registry)}
        for server in (servers[name] for name in MEASURED):
            package = next(word for word in server.command[1:] if word != "-y").rpartition("/")[2]
            row = f"`{server.command[0]}` `{package}`"
            with new_laptop([server], {PROJECT}) as laptop, closing(Rig(laptop.home)) as rig:
                registry.write_settings(laptop.home)
                new_users[row] = measure_new_user(rig, laptop, server, registry)
                replies[row], memory[row] = measure_sessions(rig, laptop, server)
    ways = ["Launcher, no proxy", "`install: false`", "Installed", "Ratio"]
    for title, columns, rows in (
        ("A new session's first reply", ways, replies),
        ("Memory for each session", ways, memory),
        ("A new user's first sandboxed call", ways[1:3], new_users),
    ):
        print(f"| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        print("".join(f"| {row} | {cells} |\n" for row, cells in rows.items()))


if __name__ == "__main__":
    main()
