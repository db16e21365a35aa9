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


def memory_of_descendants(ancestor: int | None = None) -> dict[int, dict[str, int]]:
    """For each live descendant of a process, by default this one, the fields of its `smaps_rollup` in bytes."""
    found = {}
    for pid in _descendants(ancestor or os.getpid()):
        # A process that has ended has no memory to read, even if nobody has waited for it yet.
        with suppress(FileNotFoundError, ProcessLookupError):
            rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]]
            found[pid] = {name.rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in rows}
    return found


def anonymous_memory_of_program(pid: int) -> int:
    """The bytes of its own executable that a process has changed, nearly all by relocation as it was loaded."""
    program, in_program, total = os.readlink(f"/proc/{pid}/exe"), False, 0
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, value, *_ = *line.split(), ""
        if not name.endswith(":"):
            in_program = line.endswith(program)
        elif in_program and name == "Anonymous:":
            total += int(value) * 1024
    return total


def _descendants(pid: int) -> Iterator[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        for thread in threads:
            # One thread may end while the others go on.
            with suppress(FileNotFoundError, ProcessLookupError):
                for child in map(int, (thread / "children").read_text().split()):
                    yield child
                    yield from _descendants(child)
