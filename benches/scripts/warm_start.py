"""Measures a new thread's first call to the real `server-memory`, with `warm` and without. Prints a Markdown table.

    tests/e2e/install
    benches/run warm

It needs Node and Python 3.11. Each figure is the time that a client waits, and the median of rounds that alternate
between the two entries.
"""

import asyncio
import time
from statistics import median

from load.client import Caller, Connection
from measuring import ROUNDS, temporary_rig
from rig import E2E, Proxy, until

SERVER = E2E / "node_modules/.bin/mcp-server-memory"


def has_warm_session(proxy: Proxy) -> bool:
    return any(session["state"] == "warm" for session in proxy.admin("GET", "/sessions"))


async def milliseconds_for_first_call(proxy: Proxy, server: str, thread: str) -> float:
    # A server that is still starting would take the cores from the call.
    until(lambda: has_warm_session(proxy), "a warm session")
    await asyncio.sleep(0.3)

    request = Caller(thread=thread).call(f"{server}__read_graph", {})
    with await Connection.open(proxy.port) as connection:
        began = time.perf_counter()
        response = await connection.ask(request)
        took = time.perf_counter() - began
    assert "entities" in response.text, response
    proxy.admin("DELETE", f"/sessions?thread={thread}")
    return took * 1000


async def main() -> None:
    assert SERVER.exists(), "run tests/e2e/install first"
    with temporary_rig() as rig:
        entry = {"command": str(SERVER), "env": {"MEMORY_FILE_PATH": str(rig.folder / "memory.jsonl")}}
        proxy = rig.proxy({"mcpServers": {"cold": entry, "warm": {**entry, "warm": 1}}})
        # Both servers are listed first, so that no timed call waits for that.
        for server in ("cold", "warm"):
            assert "result" in proxy.call(f"{server}__read_graph")

        cold_times, warm_times = [], []
        for number in range(ROUNDS):
            cold_times.append(await milliseconds_for_first_call(proxy, "cold", f"cold{number}"))
            warm_times.append(await milliseconds_for_first_call(proxy, "warm", f"warm{number}"))
        assert proxy.metric("mcp_sidecar_warm_hits_total") == ROUNDS

    cold = median(cold_times)
    warm = median(warm_times)
    print("| A new thread's first call | Cold | Warm | Ratio |\n|---|--:|--:|--:|")
    print(f"| `server-memory` | {cold:.0f} ms | {warm:.1f} ms | 1/{cold / warm:.1f} |")


if __name__ == "__main__":
    asyncio.run(main())
