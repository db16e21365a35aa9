"""Measures what a small and a large call cost by each way in, and with each feature. Prints Markdown tables.

    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run features

It needs Linux, Python 3.11 and openssl, and takes about a minute. Each figure is the proxy's own CPU time for one
checked reply, and the median of rounds that visit every row in turn. Calls go one at a time to a legacy stdio server,
which returns its arguments. The features are measured with a legacy client over HTTP.
"""

import asyncio
import json
import random
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path
from statistics import median

from features_server import echo
from features_setups import LARGE_BYTES, PAGE_CHARS, SERVER_COMMAND, TOOL, Json, Peers, Setup, Setups, StdioClient
from measuring import ROUNDS, temporary_rig
from rig import BINARY

SMALL = {"path": "/workspace/notes.md", "text": 'Say "grüß dich"\n', "rows": [{"id": 1, "ok": True}]}
# A round of small calls fills a batch of spans, so that each round pays for sending them.
SMALL_CALLS_A_ROUND = 300
LARGE_CALLS_A_ROUND = 10
WORDS = ["the", "request", "returned", "nothing", "because", "of", "a", "timeout", "in", "worker", "42", "{x: [1]}"]
WORDS += ['"quoted"', "C:\\temp", "\tindented", "end.\n", "naïve", "ошибка", "日本語", "🙂"]


@cache
def large_arguments(size: int) -> Json:
    """About so many bytes, half in one text and half in small objects. They are the same in every run."""
    chance = random.Random(0)

    def sentence() -> str:
        return " ".join(chance.choices(WORDS, k=chance.randint(1, 20)))

    lines: list[str] = []
    rows: list[Json] = []
    while size > 0:
        path = f"/workspace/src/part{chance.randrange(1000)}.py"
        owner = chance.choice([None, {"name": chance.choice(WORDS), "active": chance.random() < 0.5}])
        rows.append({"id": len(rows), "at": path, "score": chance.random(), "owner": owner, "note": sentence()})
        lines.append(f"{path}: {sentence()} {sentence()}")
        size -= len(json.dumps([rows[-1], lines[-1]], ensure_ascii=False).encode())
    return {"path": SMALL["path"], "text": "\n".join(lines), "rows": rows}


def check(result: Json, arguments: Json, is_paged: bool = False) -> None:
    if is_paged and len(arguments["text"]) > PAGE_CHARS:
        page = result["content"][0]["text"]
        assert 0 < len(page) <= PAGE_CHARS and arguments["text"].startswith(page), page[:500]
        assert "mcp-sidecar/cursor" in result["_meta"]
    else:
        assert all(result.get(key) == value for key, value in echo(arguments).items()), str(result)[:500]


def cpu_of_each_thread(pids: Sequence[int]) -> dict[Path, int]:
    """In nanoseconds. `load.usage` gives only the sum, which drops when an idle thread ends."""
    found = {}
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                found[thread] = int((thread / "schedstat").read_text().split()[0])
    return found


async def microseconds_a_call(setup: Setup, arguments: Json, calls: int) -> float:
    before = cpu_of_each_thread(setup.pids)
    for _ in range(calls):
        check(await setup.call(arguments), arguments, setup.is_paged)
    after = cpu_of_each_thread(setup.pids)
    return sum(now - before.get(thread, 0) for thread, now in after.items()) / calls / 1000


async def measure(setups: Mapping[str, Setup], arguments_for: Callable[[Setup], Json], calls: int) -> dict[str, float]:
    # The first calls start the server, and grow the proxy's buffers.
    for setup in setups.values():
        await microseconds_a_call(setup, arguments_for(setup), 3)
    costs: dict[str, list[float]] = {name: [] for name in setups}
    for _ in range(ROUNDS):
        for name, setup in setups.items():
            costs[name].append(await microseconds_a_call(setup, arguments_for(setup), calls))
    return {name: median(rounds) for name, rounds in costs.items()}


async def compare(heading: str, setups: Mapping[str, Setup]) -> None:
    """Prints a table whose ratios are to its first row."""
    small_costs = await measure(setups, lambda _: SMALL, SMALL_CALLS_A_ROUND)
    large_costs = await measure(setups, lambda setup: large_arguments(setup.large_bytes), LARGE_CALLS_A_ROUND)
    first = next(iter(setups))
    print(f"| {heading} | CPU for a small call | Ratio | For a large one | Ratio |\n|---|--:|--:|--:|--:|")
    for name in setups:
        cells = [f"{costs[name]:,.0f} µs | {costs[name] / costs[first]:.2f}" for costs in (small_costs, large_costs)]
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def compare_commands(setups: Setups) -> None:
    """Prints the wall time of `call`. It starts a server each time, so it is compared with a client that does too."""
    argv = [str(BINARY), "call", "--config", str(setups.write_config("call")), "--json", TOOL, "-"]
    env = setups.new_home("call")

    def directly(arguments: Json) -> Json:
        server = subprocess.Popen(SERVER_COMMAND, env=env, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with closing(StdioClient(server)) as client:
            client.greet()
            return client.result("echo", arguments)

    def by_command(arguments: Json) -> Json:
        return dict(json.loads(subprocess.check_output(argv, input=json.dumps(arguments).encode(), env=env)))

    print("| One call, from start to exit | Wall time for a small call | For a large one |\n|---|--:|--:|")
    for name, call in {"The server, started directly": directly, "`call`": by_command}.items():
        cells = []
        for arguments in (SMALL, large_arguments(LARGE_BYTES)):
            seconds = []
            for _ in range(ROUNDS):
                began = time.perf_counter()
                result = call(arguments)
                seconds.append(time.perf_counter() - began)
                check(result, arguments)
            cells.append(f"{median(seconds) * 1000:.0f} ms")
        print(f"| {name} | {' | '.join(cells)} |")
    print()


async def main() -> None:
    with temporary_rig() as rig, ExitStack() as cleanup:
        setups = Setups(rig, cleanup)
        await compare("Way in", await setups.ways_in())
        compare_commands(setups)
        await compare("Feature", await setups.features())
        # A reply looks the same whether or not these features are on.
        assert set(Peers.requests) == {"/keys", "/call", "/result", "/v1/traces"}, Peers.requests


if __name__ == "__main__":
    asyncio.run(main())
