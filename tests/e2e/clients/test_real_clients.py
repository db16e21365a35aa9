"""Real client applications, run headless, call tools through the proxy and hand the results to a scripted model."""

import json
import os
import re
from pathlib import Path

import pytest

from clients.lost_sessions import DIGEST, SCRIPT, SERVERS, SIDECAR, TEXT, assert_told
from clients.real.applications import ALL, CLAUDE_CODE, CODEX, GEMINI_CLI, NODE, OPENCODE, Application
from clients.real.turn import Transport, Turn, project
from rig import BINARY, DEMO, E2E

FILESYSTEM_SERVER = E2E / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
FIRST_LAUNCHES = 5

pytestmark = pytest.mark.usefixtures("applications_can_run")
each_transport = pytest.mark.parametrize("transport", ["http", "stdio"])


def label(value: Application | str) -> str:
    return value if isinstance(value, str) else value.name


@each_transport
@pytest.mark.parametrize("application", ALL, ids=label)
def test_calls_tools_and_learns_of_resets(tmp_path: Path, application: Application, transport: Transport) -> None:
    seen = Turn(tmp_path, application, transport, SERVERS, SCRIPT, SIDECAR).play()

    assert f"{application.prefix}demo__sha256" in seen.tools
    assert_told(seen.results, hides_notices=application in (CLAUDE_CODE, CODEX))


@each_transport
def test_a_conversation_of_codex_names_the_thread(tmp_path: Path, transport: Transport) -> None:
    audit = tmp_path / "audit.jsonl"
    sidecar = {"threadFrom": ["_meta.threadId", "_meta.vscode.conversationId"], "auditLog": str(audit)}

    Turn(tmp_path, CODEX, transport, {"demo": DEMO}, [("demo__sha256", {"text": TEXT})], sidecar).play()

    [conversation] = re.findall(r"^session id: (\S+)$", (tmp_path / "application.log").read_text(), re.MULTILINE)
    assert [json.loads(line)["thread"] for line in audit.read_text().splitlines()] == [conversation]


@each_transport
@pytest.mark.parametrize("application", [CLAUDE_CODE, CODEX], ids=label)
def test_a_slow_server_hides_no_other_tools(tmp_path: Path, application: Application, transport: Transport) -> None:
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    # Nothing ever opens the gate, so this server is still starting when the turn ends.
    script = 'touch "$1" && cat "$2" && exec "$3" demo-server'
    calls = [("demo__sha256", {"text": TEXT})]

    # The applications' deadlines can't be put off here, and a busy machine can miss one. So there are several tries,
    # each from nothing. A proxy that waits for the slow server fails them all.
    for launch in range(FIRST_LAUNCHES):
        folder = tmp_path / f"launch-{launch}"
        slow = {"command": "sh", "args": ["-c", script, "slow", str(folder / "started"), str(gate), str(BINARY)]}
        servers = {"slow": slow, "demo": DEMO}
        seen = Turn(folder, application, transport, servers, calls, first_launch=True).play()
        if f"{application.prefix}demo__sha256" in seen.tools:
            break
    else:
        pytest.fail(f"no launch offered the quick server's tool; the last offered {seen.tools}")

    assert DIGEST in seen.result
    assert (folder / "started").exists()
    assert not [tool for tool in seen.tools if "slow__" in tool]


@pytest.mark.parametrize(
    ("application", "transport"),
    [(CLAUDE_CODE, "stdio"), (GEMINI_CLI, "stdio"), (GEMINI_CLI, "http"), (OPENCODE, "stdio"), (OPENCODE, "http")],
    ids=label,
)
def test_roots_hold_for_the_first_call(tmp_path: Path, application: Application, transport: Transport) -> None:
    note = project(tmp_path) / "note.txt"
    note.write_text(TEXT)
    # With no folder among its arguments, it allows only the client's roots. As its list is saved, the call starts it.
    files = {"command": str(NODE), "args": [str(FILESYSTEM_SERVER)]}
    if transport == "http":
        files["isolation"] = "client"
    calls = [("files__read_text_file", {"path": str(note)})]

    seen = Turn(tmp_path, application, transport, {"files": files}, calls).play()

    assert TEXT in seen.result
