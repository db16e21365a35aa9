"""Runs several agents at once, as a platform's worker does: `python -m clients.frameworks.worker MODULE TURNS`.

The turns are a JSON list of arguments for the module's `ask`. It prints the list of their answers.
"""

import asyncio
import importlib
import json
import sys


async def main(module: str, turns: str) -> None:
    ask = importlib.import_module(f"clients.frameworks.{module}").ask
    print(json.dumps(await asyncio.gather(*(ask(**turn) for turn in json.loads(turns)))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
