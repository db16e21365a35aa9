"""The official SDKs' clients and real servers, with the proxy between them."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import pytest

from rig import BINARY, DEMO, E2E, LEGACY, MODERN, TOOLS, Proxy, Rig, free_port, http, until
from sdk.clients import Agent, npm_server, python, text_of, typescript

# The proxy is then ready only once every server is listed, even on a busy machine.
PATIENT = {"discoveryWait": "60s"}

Sdk = Callable[..., AbstractContextManager[Agent]]
either_sdk = pytest.mark.parametrize("sdk", [typescript, python])


def pids(proxy: Proxy) -> dict[str, int]:
    return {session["server"]: session["pid"] for session in proxy.admin("GET", "/sessions")}


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Proxy]:
    """One proxy for the tests that change nothing, since real servers are slow to start."""
    rig, port = Rig(tmp_path_factory.mktemp("interop")), free_port()
    script, url = str(E2E / "servers/sdk_server.py"), f"http://127.0.0.1:{port}/mcp"
    servers = {
        "everything": npm_server("everything", "stdio"),
        "http": {"url": url},
        "http-modern": {"url": url, "protocol": "modern"},
        "stdio": {"command": sys.executable, "args": [script]},
        "stdio-modern": {"command": sys.executable, "args": [script], "protocol": "modern"},
    }
    try:
        rig.spawn("python-server", [sys.executable, script, str(port)])
        until(lambda: http("GET", f"http://127.0.0.1:{port}/")[0], "the Python server")
        yield rig.proxy({"mcpServers": servers, "sidecar": PATIENT})
    finally:
        rig.close()


@either_sdk
def test_a_file_is_written_and_committed_though_a_server_is_killed(rig: Rig, sdk: Sdk) -> None:
    repo = rig.folder / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True)
    servers = {
        "files": npm_server("filesystem", str(repo)),
        "memory": npm_server("memory") | {"env": {"MEMORY_FILE_PATH": str(rig.folder / "memory.jsonl")}},
        "git": {"command": str(TOOLS / "git-server/bin/mcp-server-git")},
    }
    proxy = rig.proxy({"mcpServers": servers, "sidecar": PATIENT})

    with sdk("http", proxy.url) as agent:
        assert {"files__write_file", "memory__read_graph", "git__git_commit"} <= agent.tools()
        agent.call("files__write_file", path=str(repo / "note.txt"), content="Grüße 🌍\n")
        agent.call("memory__create_entities", entities=[{"name": "note", "entityType": "file", "observations": []}])
        agent.call("git__git_add", repo_path=str(repo), files=["note.txt"])

        before = pids(proxy)
        os.kill(before["git"], signal.SIGKILL)
        until(lambda: proxy.metric("mcp_sidecar_evictions_total", server="git", reason="disconnected"), "the eviction")

        agent.call("git__git_commit", repo_path=str(repo), message="Add a note")
        assert "Add a note" in agent.call("git__git_log", repo_path=str(repo))
        assert agent.call("files__read_text_file", path=str(repo / "note.txt")) == "Grüße 🌍\n"
        assert [entity["name"] for entity in json.loads(agent.call("memory__read_graph"))["entities"]] == ["note"]

    assert subprocess.check_output(["git", "-C", repo, "show", "HEAD:note.txt"]).decode() == "Grüße 🌍\n"
    after = pids(proxy)
    assert [server for server in servers if after[server] != before[server]] == ["git"]


def test_each_thread_is_confined_to_its_own_folder(rig: Rig) -> None:
    root = rig.folder / "workspaces"
    servers = {"files": npm_server("filesystem", "${workspace}")}
    proxy = rig.proxy({"mcpServers": servers, "sidecar": {"workspaces": {"root": str(root)}}})

    def call(thread: str, tool: str, **arguments: str) -> Any:
        return proxy.call(f"files__{tool}", arguments, headers={"X-Mcp-User": "ada", "X-Mcp-Thread": thread})["result"]

    for thread in ("one", "two"):
        call(thread, "write_file", path="note.txt", content=f"from {thread}")

    for thread, other in (("one", "two"), ("two", "one")):
        theirs = root / "ada" / other / "note.txt"
        assert text_of(call(thread, "read_text_file", path="note.txt")) == f"from {thread}"
        assert "Access denied" in text_of(call(thread, "read_text_file", path=str(theirs)))
        assert "Access denied" in text_of(call(thread, "write_file", path=f"../{other}/note.txt", content="lost"))
        assert theirs.read_text() == f"from {other}"


def test_a_source_tree_is_read_edited_and_written_back_under_mount_as(rig: Rig) -> None:
    home = rig.folder / "workspaces/default/default"
    tree = {
        "venv/activate": f'VIRTUAL_ENV="{home}/venv" # DRAFT\n',
        "index.js": 'import u from "./src/util.js";\nimport "src/util.js"; // index.js, DRAFT\n',
        "src/util.js": 'export default "/workspace/src/util.js"; // ../index.js, DRAFT\n',
        ".gitignore": "/workspace/build\nDRAFT\n",
        "docs/read me.md": "\ufeffDRAFT: [é](../src/util.js) file:///workspace/index.js\t😀\n",
        "root.txt": "/workspace/DRAFT",
    }
    for name, text in tree.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(text.encode())
    workspaces = {"root": str(rig.folder / "workspaces"), "mountAs": "/workspace"}
    servers = {"files": npm_server("filesystem", "${workspace}")}
    proxy = rig.proxy({"mcpServers": servers, "sidecar": {"workspaces": workspaces}})

    def call(tool: str, **arguments: Any) -> Any:
        result = proxy.call(f"files__{tool}", arguments)["result"]
        assert not result.get("isError"), result
        return result

    for name, text in tree.items():
        path = f"/workspace/{name}"
        read = call("read_text_file", path=path)
        assert (text_of(read), read["structuredContent"]["content"]) == (text, text)

        call("write_file", path=f"{path}.copy", content=text_of(read))
        call("edit_file", path=f"{path}.copy", edits=[{"oldText": "DRAFT", "newText": "/workspace/src"}])
        assert (home / f"{name}.copy").read_bytes() == text.replace("DRAFT", "/workspace/src").encode()
        moved = call("move_file", source=f"{path}.copy", destination=f"{path}.new")
        assert f'"{path}.new"' in moved["content"][-1]["text"]
        assert (str(home) in text_of(moved)) == (str(home) in text)

        call("write_file", path=path, content=text_of(read))
        assert (home / name).read_bytes() == text.encode()


@either_sdk
def test_a_legacy_server_asks_reports_progress_and_links(shared: Proxy, sdk: Sdk) -> None:
    with sdk("http", shared.url) as agent:
        assert "Name: Ada" in agent.call("everything__trigger-elicitation-request")
        assert len(agent.heard["elicitation"]) == 1

        assert "Forty-two" in agent.call("everything__trigger-sampling-request", prompt="Six times seven?")
        [question] = agent.heard["sampling"]
        assert "Six times seven?" in question["text"]

        agent.call("everything__trigger-long-running-operation", duration=0.6, steps=3)
        # An SDK may drop the last report, which arrives together with the result.
        assert agent.heard["progress"] in ([1, 2], [1, 2, 3])

        result = agent.do("call", {"name": "everything__get-resource-links", "arguments": {"count": 2}})
        links = [block["uri"] for block in result["content"] if block["type"] == "resource_link"]
        assert len(links) == 2
        for uri in links:
            [content] = agent.do("read", {"uri": uri})["contents"]
            assert content["uri"] == uri and (content.get("text") or content.get("blob"))


def test_a_task_asks_a_question_and_is_followed_to_its_result(shared: Proxy) -> None:
    call = {"name": "everything__simulate-research-query", "arguments": {"topic": "tides", "ambiguous": True}}
    with typescript("http", shared.url) as agent:
        result = agent.do("task", call)
    assert "Research Report: tides (Ada)" in text_of(result)
    assert agent.heard["task"][-1]["status"] == "input_required"
    [task_id] = {task["taskId"] for task in agent.heard["task"]}
    [question] = agent.heard["elicitation"]
    for message in (result, question):
        assert message["_meta"]["io.modelcontextprotocol/related-task"] == {"taskId": task_id}


@pytest.mark.parametrize(("sdk", "own_revision"), [(typescript, LEGACY), (python, MODERN)])
def test_a_server_of_both_eras_asks_in_each(shared: Proxy, sdk: Sdk, own_revision: str) -> None:
    revisions = {"http": own_revision, "http-modern": MODERN, "stdio": LEGACY, "stdio-modern": MODERN}
    with sdk("http", shared.url) as agent:
        greetings = {server: agent.call(f"{server}__greet") for server in revisions}
    assert greetings == {server: f"Hello Ada, in {revision}" for server, revision in revisions.items()}
    assert [question["message"] for question in agent.heard["elicitation"]] == ["Who is there?"] * len(revisions)


@either_sdk
def test_a_client_over_sse(shared: Proxy, sdk: Sdk) -> None:
    with sdk("sse", shared.url.replace("/mcp", "/sse")) as agent:
        assert "everything__echo" in agent.tools()
        assert agent.call("http-modern__greet") == f"Hello Ada, in {MODERN}"


@either_sdk
def test_a_client_over_stdio(rig: Rig, sdk: Sdk) -> None:
    config = rig.folder / "proxy.json"
    config.write_text(json.dumps({"mcpServers": {"everything": npm_server("everything", "stdio"), "demo": DEMO}}))
    argv = [BINARY, "serve", "--stdio", "--config", config, "--state-dir", rig.folder / "state"]
    with sdk("stdio", *map(str, argv)) as agent:
        assert agent.call("demo__echo", text="hello") == "hello"
        assert "Name: Ada" in agent.call("everything__trigger-elicitation-request")
        assert {"demo__echo", "everything__echo"} <= agent.tools()
