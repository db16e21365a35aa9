"""Measures ten windows with ten real servers, started directly, attached and shared. Prints Markdown tables.

    tests/e2e/install
    cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run many_windows

It needs Linux, Python 3.11, git and 8 GiB of free memory. It takes about ten minutes, and fetches the servers on its
first run. The entries are `npx` and `uvx` commands, whose registry is on loopback. Memory is PSS, which counts a shared
page once, summed over the servers, their launchers, the shims and the proxy. The windows open with warm caches,
installed packages and saved lists, as on any day but the first.
"""

import time
from collections.abc import Sequence
from itertools import product
from statistics import median, quantiles

from clients.windows.laptop import Laptop, Server, new_laptop
from clients.windows.processes import adopt_orphans, memory_of_descendants
from load.usage import MIB
from packages.registry import new_registry
from published_servers import offer_servers
from rig import until

PROJECT_OF_EACH_WINDOW = ["shop"] * 4 + ["blog"] * 3 + ["game"] * 3
# The flags of `import`, which the direct set-up never runs.
SETUPS = {"Direct": None, "Attached": [], "Shared": ["--share"]}
SERVERS_CALLED = (0, 3, 10)
# Node gives memory back once it has been idle for a while, and the proxy does so every 5 s.
SETTLING_SECONDS = 30
SHIM_STARTS = 200


class Window:
    def __init__(self, laptop: Laptop, project: str, servers: Sequence[Server]) -> None:
        self.project = project
        self.clients = {server.name: laptop.start(server.name, project) for server in servers}
        for server in servers:
            assert server.tool in self.clients[server.name].greet_and_list(), server.name

    def call(self, server: Server) -> None:
        reply = self.clients[server.name].call(server.tool, server.arguments)
        assert server.expected.format(project=self.project) in reply, f"{server.name}: {reply}"


def measure_workloads(windows: Sequence[Window], servers: Sequence[Server]) -> list[str]:
    """A cell of the table for each number of servers called."""
    cells = []
    for called in SERVERS_CALLED:
        # Each window begins at another server, so that large and small servers are called equally often.
        for first, window in enumerate(windows):
            for position in range(first, first + called):
                window.call(servers[position % len(servers)])
        time.sleep(SETTLING_SECONDS)
        processes = memory_of_descendants().values()
        cells.append(f"{len(processes)} processes, {sum(memory['Pss'] for memory in processes) / MIB:,.0f} MiB")
    return cells


def measure_shims(laptop: Laptop, windows: Sequence[Window], servers: Sequence[Server]) -> dict[str, str]:
    """The memory is that of the windows' shims, which have each relayed a list and a call, less their servers."""
    processes = memory_of_descendants()
    shims = [processes[client.process.pid] for window in windows for client in window.clients.values()]
    milliseconds = []
    for number in range(SHIM_STARTS):
        server, began = servers[number % len(servers)], time.perf_counter()
        client = laptop.start(server.name, PROJECT_OF_EACH_WINDOW[0])
        assert server.tool in client.greet_and_list()
        milliseconds.append((time.perf_counter() - began) * 1000)
        client.close()
    return {
        f"From its start to a saved list, median of {SHIM_STARTS}": f"{median(milliseconds):.1f} ms",
        "The same, p95": f"{quantiles(milliseconds, n=20)[-1]:.1f} ms",
        f"Private dirty memory, largest of {len(shims)}": f"{max(it['Private_Dirty'] for it in shims) / MIB:.2f} MiB",
        f"Anonymous memory, largest of {len(shims)}": f"{max(it['Anonymous'] for it in shims) / MIB:.2f} MiB",
    }


def live_through_first_day(laptop: Laptop, servers: Sequence[Server], import_flags: Sequence[str] | None) -> None:
    """Fills the launchers' caches. With a proxy, it also has the packages installed and their lists saved."""
    for server in servers:
        laptop.save_lists(server.name, PROJECT_OF_EACH_WINDOW[0])
    if import_flags is None:
        return
    laptop.import_servers(import_flags)
    for server in servers:
        laptop.save_lists(server.name, PROJECT_OF_EACH_WINDOW[0])
    until(lambda: len(laptop.installed_versions()) == len(servers), "the installs in the background", seconds=600)
    for server, project in product(servers, set(PROJECT_OF_EACH_WINDOW)):
        laptop.save_lists(server.name, project)


def main() -> None:
    adopt_orphans()
    columns, shim = [], {}
    with new_registry() as registry:
        servers = offer_servers(registry)
        for setup, import_flags in SETUPS.items():
            with new_laptop(servers, set(PROJECT_OF_EACH_WINDOW)) as laptop:
                registry.write_settings(laptop.home)
                live_through_first_day(laptop, servers, import_flags)
                windows = [Window(laptop, project, servers) for project in PROJECT_OF_EACH_WINDOW]
                columns.append(measure_workloads(windows, servers))
                if setup == "Attached":
                    shim = measure_shims(laptop, windows, servers)
    print(f"| Servers that each window calls | {' | '.join(SETUPS)} |\n|---|--:|--:|--:|")
    for called, *cells in zip(SERVERS_CALLED, *columns, strict=True):
        print(f"| {called} | {' | '.join(cells)} |")
    print("\n| One shim | |\n|---|--:|")
    for row, figure in shim.items():
        print(f"| {row} | {figure} |")


if __name__ == "__main__":
    main()
