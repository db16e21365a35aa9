"""Calls with which a model loses a session before each form of result, and what it must be shown of that.

The pool has one place, so a call to `demo` evicts the session of `tally`, with nothing to wait for.
"""

import hashlib
import re
import sys
from typing import Any

from rig import DEMO
from servers import tally_server

SERVERS = {"tally": {"command": sys.executable, "args": [tally_server.__file__]}, "demo": DEMO | {"stateless": True}}
SIDECAR = {"maxSessions": 1}
TEXT = "from a real client"
# Only the server can have worked this out, whereas a client's error might quote the arguments.
DIGEST = hashlib.sha256(TEXT.encode()).hexdigest()
RESET = "MCP_SESSION_RESET:"

SCRIPT: list[tuple[str, dict[str, Any]]] = [("tally__text", {})]
for form in tally_server.TOOLS:
    SCRIPT += [("demo__sha256", {"text": TEXT}), (f"tally__{form}", {}), (f"tally__{form}", {})]


def gist(result: str) -> tuple[bool, int | None]:
    """Whether a result tells of a reset, and its count if the tool ran."""
    counted = re.search(r"Counted to (\d+)\.", result)
    return RESET in result, int(counted[1]) if counted else None


def assert_told(results: list[str], hides_notices: bool) -> None:
    """`results` are the script's, as the model was shown them. A client that `hides_notices` is refused."""
    assert len(results) == len(SCRIPT), results
    assert gist(results[0]) == (False, 1), results[0]
    expected = [(True, None), (False, 1)] if hides_notices else [(True, 1), (False, 2)]
    for form, digest, *after in zip(tally_server.TOOLS, results[1::3], results[2::3], results[3::3], strict=True):
        assert DIGEST in digest and RESET not in digest, digest
        assert [gist(result) for result in after] == expected, (form, after)
