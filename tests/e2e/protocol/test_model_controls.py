"""The official SDKs' clients pass through confirmation and paging, in front of a server on the Python SDK."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from rig import E2E, Proxy, Rig, free_port, http, until
from sdk.clients import Agent, python, text_of, typescript

PAGE_CHARS = 2000
CURSOR, STRUCTURED_CURSOR = "mcp-sidecar/cursor", "mcp-sidecar/structuredCursor"
LONG = {"text": "Grüße 🌍", "times": 400}

either_era_of_server = pytest.mark.parametrize("server", ["legacy", "modern"])


@pytest.fixture(scope="module")
def proxy(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Proxy]:
    """One proxy for all of the tests, since a real server is slow to start."""
    rig, port = Rig(tmp_path_factory.mktemp("model-controls")), free_port()
    entry = {"url": f"http://127.0.0.1:{port}/mcp", "confirmTools": ["append", "sign"]}
    config = {
        "mcpServers": {era: entry | {"protocol": era} for era in ("legacy", "modern")},
        "sidecar": {"discoveryWait": "60s", "profiles": {"default": {}, "paged": {"maxResultChars": PAGE_CHARS}}},
    }
    try:
        rig.spawn("python-server", [sys.executable, E2E / "servers/sdk_server.py", str(port)])
        until(lambda: http("GET", f"http://127.0.0.1:{port}/")[0], "the Python server")
        yield rig.proxy(config)
    finally:
        rig.close()


@pytest.fixture(scope="module", params=["typescript", "python", "python-over-sse"])
def connected(request: pytest.FixtureRequest, proxy: Proxy) -> Iterator[Agent]:
    url = f"{proxy.url}/paged"
    clients = {
        "typescript": typescript("http", url),
        "python": python("http", url),
        "python-over-sse": python("sse", url.replace("/mcp", "/sse")),
    }
    with clients[request.param] as agent:
        # A client checks results against the schemas of the tools that it has listed.
        assert "read_result" in agent.tools()
        yield agent


@pytest.fixture
def agent(connected: Agent) -> Agent:
    connected.heard.clear()
    connected.do("answer", "accept")
    return connected


def questions(agent: Agent) -> list[str]:
    return [question["message"] for question in agent.heard["elicitation"]]


def pages_from(agent: Agent, result: Any) -> list[str]:
    """The first block of this result, and that of each page after it."""
    pages = [result["content"][0]["text"]]
    while cursor := result.get("_meta", {}).get(CURSOR):
        assert cursor in result["content"][1]["text"]
        result = read(agent, cursor)
        pages.append(result["content"][0]["text"])
    assert len(pages) > 1 and max(map(len, pages)) <= PAGE_CHARS
    return pages


def read(agent: Agent, cursor: str, **arguments: str) -> Any:
    result = agent.do("call", {"name": "read_result", "arguments": {"cursor": cursor, **arguments}})
    assert not result.get("isError"), result
    return result


@either_era_of_server
def test_each_accepted_call_runs_once(proxy: Proxy, agent: Agent, server: str, tmp_path: Path) -> None:
    file = tmp_path / "proof"
    arguments = {"path": str(file), "line": "once"}
    for calls in (1, 2):
        assert agent.call(f"{server}__append", **arguments) == "Added"
        assert file.read_text() == "once\n" * calls
        assert len(questions(agent)) == calls

    question, _, shown = questions(agent)[0].partition("\n\n")
    assert f"{server}__append" in question
    assert json.loads(shown) == arguments
    [record] = proxy.admin("GET", "/calls?limit=1")
    assert (record["confirmedBy"], record["confirmerName"]) == ("client", "Ada")


@either_era_of_server
def test_a_tool_asks_its_own_question_after_one_confirmation(agent: Agent, server: str, tmp_path: Path) -> None:
    file = tmp_path / "proof"
    assert agent.call(f"{server}__sign", path=str(file)) == "Added"
    assert file.read_text() == "Ada\n"
    confirmation, own = questions(agent)
    assert f"{server}__sign" in confirmation
    assert own == "Who is there?"


@either_era_of_server
@pytest.mark.parametrize(("tool", "action"), [("append", "decline"), ("append", "cancel"), ("sign", "decline")])
def test_a_call_that_is_not_accepted_is_not_sent(
    agent: Agent, server: str, tool: str, action: str, tmp_path: Path
) -> None:
    file = tmp_path / "proof"
    agent.do("answer", action)
    result = agent.do("call", {"name": f"{server}__{tool}", "arguments": {"path": str(file), "line": "never"}})
    assert result["isError"]
    failure = result["_meta"]["mcp-sidecar/error"]
    assert (failure["code"], failure["outcome"]) == ("MCP_DENIED", "not_sent")
    assert len(questions(agent)) == 1
    assert not file.exists()


@either_era_of_server
def test_the_pages_of_a_structured_result_add_up(proxy: Proxy, agent: Agent, server: str) -> None:
    tool = f"{server}__repeat"
    # With no limit the tool has a schema, which would make a client refuse a result with no structured content.
    listed = proxy.request("tools/list", {})["result"]["tools"]
    assert any(it["name"] == tool and "outputSchema" in it for it in listed)
    whole = proxy.call(tool, LONG)["result"]

    first = agent.do("call", {"name": tool, "arguments": LONG})
    assert not first.get("isError") and "structuredContent" not in first
    assert "".join(pages_from(agent, first)) == text_of(whole)
    # The legacy server's text repeats its structured content byte for byte, so that is paged only once.
    cursor = first["_meta"].get(STRUCTURED_CURSOR)
    assert (cursor is None) == (server == "legacy")
    structured = pages_from(agent, read(agent, cursor) if cursor else first)
    assert json.loads("".join(structured)) == whole["structuredContent"]
    assert "399: Grüße 🌍" in text_of(read(agent, first["_meta"][CURSOR], pattern="399: "))


@either_era_of_server
def test_a_short_result_keeps_its_structured_content(agent: Agent, server: str) -> None:
    result = agent.do("call", {"name": f"{server}__repeat", "arguments": {"text": "short", "times": 1}})
    assert result["structuredContent"] == {"lines": ["0: short"]}
    assert CURSOR not in result.get("_meta", {})
