"""A stateful replica on the Python SDK: `counting_server.py NAME ADDRESS PORT`.

`count {id}` adds the line `ID NAME SESSION` to the file `journal`, and returns how many calls its session has had.
"""

import asyncio
import sys
from collections import Counter

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("counting", log_level="WARNING")
counts: Counter[str] = Counter()


@server.tool()
async def count(id: str, context: Context) -> str:
    session = (context.headers or {})["mcp-session-id"]
    with open("journal", "a") as journal:
        journal.write(f"{id} {sys.argv[1]} {session}\n")
    counts[session] += 1
    # A signal should often find a call that has run and is not yet answered.
    await asyncio.sleep(0.03)
    return str(counts[session])


if __name__ == "__main__":
    server.run("streamable-http", host=sys.argv[2], port=int(sys.argv[3]))
