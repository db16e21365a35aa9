"""What the benchmarks in this folder share."""

import asyncio
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from load import usage
from load.client import Connection
from rig import Proxy, Rig

SCRIPTS = Path(__file__).resolve().parent
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "9"))


@contextmanager
def temporary_rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder, closing(Rig(Path(folder))) as rig:
        yield rig


async def settle() -> None:
    """Waits for longer than the 5 s after which a proxy returns freed memory to the system."""
    await asyncio.sleep(6)


async def call_all(connections: Sequence[Connection], requests: Iterator[bytes]) -> None:
    """Sends each request on the next free connection. Each must be a call whose nonce is `small`."""

    async def work(connection: Connection) -> None:
        for request in requests:
            response = await connection.ask(request)
            assert response.text == "small", response

    await asyncio.gather(*map(work, connections))


async def microseconds_a_call(
    proxies: Sequence[Proxy], connections: Sequence[Connection], requests: Sequence[bytes]
) -> float:
    """The CPU time that these proxies take together, for each of the calls."""
    before = sum(map(usage.cpu_nanoseconds, proxies))
    await call_all(connections, iter(requests))
    after = sum(map(usage.cpu_nanoseconds, proxies))
    return (after - before) / len(requests) / 1000
