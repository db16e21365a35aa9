"""A stdio server on the Python SDK, with a tool of each kind that `pooling.py` measures."""

import asyncio
import time

from mcp.server.mcpserver import MCPServer

server = MCPServer("pooling")


@server.tool()
async def echo(message: str) -> str:
    """Answers at once."""
    return message


@server.tool()
async def wait(seconds: float) -> str:
    """Lets other calls run meanwhile."""
    await asyncio.sleep(seconds)
    return "completed"


@server.tool()
async def block(seconds: float) -> str:
    """Holds up the whole process, as a synchronous library does in an asynchronous tool."""
    time.sleep(seconds)
    return "completed"


if __name__ == "__main__":
    server.run()
