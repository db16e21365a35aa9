"""Finds every process that this script has started, however indirectly, and reads its memory."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keeps the background proxy among this script's descendants after it has left its parent."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def memory_of_descendants() -> dict[int, dict[str, int]]:
    """For each live descendant's id, the fields of its `smaps_rollup` in bytes."""
    found = {}
    for pid in _descendants(os.getpid()):
        # A process that has ended has no memory to read, even if nobody has waited for it yet.
        with suppress(FileNotFoundError, ProcessLookupError):
            rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]]
            found[pid] = {name.rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in rows}
    return found


def _descendants(pid: int) -> Iterator[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        for thread in threads:
            # One thread may end while the others go on.
            with suppress(FileNotFoundError, ProcessLookupError):
                for child in map(int, (thread / "children").read_text().split()):
                    yield child
                    yield from _descendants(child)
