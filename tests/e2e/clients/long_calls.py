"""Two calls that outlast their client's timeout, and how a model that does as it is told behaves in them."""

import re
import sys
import time
from pathlib import Path

from rig import until
from servers import slow_server

TIMEOUT_SECONDS = 5
# The model calls again at once for the first target, but for the second only when it has been built.
AWAITED, NEGLECTED = "awaited", "neglected"
ARGUMENTS = [{"target": target, "seconds": 3 * TIMEOUT_SECONDS} for target in (AWAITED, NEGLECTED)]
JOURNAL_FILE = "journal.txt"
INSTRUCTION = re.compile(
    r"MCP_STILL_RUNNING:.*call the same tool again|MCP_EARLIER_CALL:.*Make the same call again", re.DOTALL
)
DELIVERY_SECONDS = 1


def server_command(folder: Path) -> list[str]:
    return [sys.executable, slow_server.__file__, str(folder / JOURNAL_FILE)]


def journal(folder: Path) -> list[str]:
    path = folder / JOURNAL_FILE
    return path.read_text().splitlines() if path.exists() else []


def steps_done(results: list[str]) -> int:
    """A model stays at a step of its script for as long as the proxy tells it to call again."""
    return sum(not INSTRUCTION.search(result) for result in results)


def dawdle(folder: Path) -> None:
    """Holds up a model while the neglected target is being built, and until the proxy has the result."""
    if journal(folder)[-1:] == [f"began {NEGLECTED}"]:
        until(lambda: f"ended {NEGLECTED}" in journal(folder), "the build to end")
        time.sleep(DELIVERY_SECONDS)
