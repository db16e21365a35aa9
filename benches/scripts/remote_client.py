"""The Python SDK's client on its defaults, for remote_calls.py: `remote_client.py URL`.

For each line of input, it has the server echo that line, and prints the milliseconds that the call took.
"""

import asyncio
import sys
import time

from mcp import Client, types


async def main() -> None:
    async with Client(sys.argv[1]) as client:
        [tool] = (it.name for it in (await client.list_tools()).tools if it.name.endswith("echo"))
        print("ready", flush=True)
        while message := (await asyncio.to_thread(sys.stdin.readline)).strip():
            began = time.perf_counter()
            result = await client.call_tool(tool, {"message": message})
            took = time.perf_counter() - began
            assert result.content == [types.TextContent(text=message)], result
            print(took * 1000, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
