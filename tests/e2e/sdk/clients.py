"""The official Python and TypeScript clients behind one blocking interface, so that a test can run with either.

Both put "Ada" in a form's first field unless told to decline it, and answer a sampling request with "Forty-two".
"""

import json
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, types
from mcp.client.context import ClientRequestContext
from mcp.client.sse import sse_client
from pydantic import BaseModel

from rig import E2E, MODERN

NODE = ["node", "-r", str(E2E / "rig/loopback.cjs")]


@dataclass
class Agent:
    # Takes `list`, `call`, `read` or (in TypeScript) `task`, and returns the result as JSON has it.
    # `answer` takes the action with which forms are answered from then on, such as "decline".
    do: Callable[[str, Any], Any]
    # What came on the way, under `progress`, `elicitation`, `sampling` and `task`.
    heard: dict[str, list[Any]]

    def tools(self) -> set[str]:
        return {tool["name"] for tool in self.do("list", {})["tools"]}

    def call(self, tool: str, /, **arguments: Any) -> str:
        """The text of a call that must succeed."""
        result = self.do("call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), result
        return text_of(result)


def npm_server(name: str, *arguments: str) -> dict[str, Any]:
    script = E2E / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    return {"command": NODE[0], "args": [*NODE[1:], str(script), *arguments]}


def text_of(result: Any) -> str:
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


@contextmanager
def typescript(transport: str, *target: str) -> Iterator[Agent]:
    """A legacy client. The transport is `http` or `sse` with a URL, or `stdio` with a command."""
    heard: dict[str, list[Any]] = defaultdict(list)
    argv = [*NODE, str(E2E / "sdk/client.mjs"), transport, *target]

    def do(action: str, params: Any) -> Any:
        assert process.stdin and process.stdout
        print(json.dumps([action, params]), file=process.stdin, flush=True)
        for line in map(json.loads, process.stdout):
            if "result" in line:
                return line["result"]
            for kind, event in line["heard"].items():
                heard[kind].append(event)
        raise AssertionError(f"the client failed at {action} {params}; see its stderr")

    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Agent(do, heard)
        process.communicate(timeout=60)
    assert process.returncode == 0


@contextmanager
def python(transport: str, *target: str) -> Iterator[Agent]:
    """Like `typescript`, but modern, except over HTTP+SSE, which only the legacy era has."""
    heard: dict[str, list[Any]] = defaultdict(list)
    form_action: Any = "accept"

    async def elicit(context: ClientRequestContext, params: types.ElicitRequestParams) -> types.ElicitResult:
        heard["elicitation"].append(question := _as_json(params))
        if form_action != "accept":
            return types.ElicitResult(action=form_action)
        field, *_ = question["requestedSchema"]["properties"]
        if field == "allow":
            return types.ElicitResult(action="accept", content={"allow": True, "name": "Ada"})
        return types.ElicitResult(action="accept", content={field: "Ada"})

    async def sample(
        context: ClientRequestContext, params: types.CreateMessageRequestParams
    ) -> types.CreateMessageResult:
        heard["sampling"].append(_as_json(params)["messages"][0]["content"])
        return types.CreateMessageResult(role="assistant", model="none", content=types.TextContent(text="Forty-two"))

    async def note_progress(progress: float, total: float | None, message: str | None) -> None:
        heard["progress"].append(progress)

    async def do(action: str, params: Any) -> Any:
        nonlocal form_action
        if action == "answer":
            form_action = params
            return params
        if action == "call":
            return _as_json(await client.call_tool(**params, progress_callback=note_progress))
        return _as_json(await (client.read_resource(**params) if action == "read" else client.list_tools()))

    server: Any = target[0]
    if transport == "stdio":
        server = StdioServerParameters(command=target[0], args=list(target[1:]))
    elif transport == "sse":
        server = sse_client(target[0])
    client = Client(server, elicitation_callback=elicit, sampling_callback=sample, read_timeout_seconds=60)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        # The SDK would fall back to the legacy era without a word.
        assert transport == "sse" or client.protocol_version == MODERN
        yield Agent(lambda action, params: portal.call(do, action, params), heard)


def _as_json(model: BaseModel) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
