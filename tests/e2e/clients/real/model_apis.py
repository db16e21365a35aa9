"""The least of four model APIs that a client needs to offer its tools, run one, and hand back the result."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol
from uuid import uuid4

Json = dict[str, Any]
LAST_WORDS = "The turn is over."


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: Json
    id: str = field(default_factory=lambda: f"call_{uuid4().hex}")


class Api(Protocol):
    def tools(self, request: Json) -> Iterator[str]:
        """The names of the tools on offer."""

    def results(self, request: Json) -> Iterator[Any]:
        """The tool results in the conversation so far."""

    def stream(self, call: Call | None) -> str:
        """The event stream that asks for the call, or else ends the turn."""


def named_events(*events: Json) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def plain_events(*events: Json) -> str:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


class AnthropicMessages:
    def tools(self, request: Json) -> Iterator[str]:
        return (tool["name"] for tool in request.get("tools", []))

    def results(self, request: Json) -> Iterator[Any]:
        for message in request["messages"]:
            if not isinstance(message["content"], str):
                yield from (block["content"] for block in message["content"] if block["type"] == "tool_result")

    def stream(self, call: Call | None) -> str:
        if call:
            block = {"type": "tool_use", "id": call.id, "name": call.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": LAST_WORDS}
        usage = {"input_tokens": 0, "output_tokens": 0}
        message = {"type": "message", "id": call.id if call else "end", "role": "assistant", "model": "scripted"}
        return named_events(
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        )


class OpenAiResponses:
    """A tool in a namespace goes by `<namespace>.<tool>` here."""

    def tools(self, request: Json) -> Iterator[str]:
        for tool in request.get("tools", []):
            if tool["type"] == "namespace":
                yield from (f"{tool['name']}.{member['name']}" for member in tool["tools"])
            elif tool["type"] == "function":
                yield tool["name"]

    def results(self, request: Json) -> Iterator[Any]:
        return (item["output"] for item in request["input"] if item.get("type") == "function_call_output")

    def stream(self, call: Call | None) -> str:
        item: Json = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": LAST_WORDS}]}
        if call:
            namespace, _, name = call.tool.rpartition(".")
            item = {"type": "function_call", "call_id": call.id, "namespace": namespace or None, "name": name}
            item["arguments"] = json.dumps(call.arguments)
        response = {"id": call.id if call else "end"}
        return named_events(
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        )


class OpenAiChat:
    def tools(self, request: Json) -> Iterator[str]:
        return (tool["function"]["name"] for tool in request.get("tools", []) if tool["type"] == "function")

    def results(self, request: Json) -> Iterator[Any]:
        return (message["content"] for message in request["messages"] if message["role"] == "tool")

    def stream(self, call: Call | None) -> str:
        delta: Json = {"content": LAST_WORDS}
        if call:
            function = {"name": call.tool, "arguments": json.dumps(call.arguments)}
            delta = {"tool_calls": [{"index": 0, "id": call.id, "type": "function", "function": function}]}
        choice = {
            "index": 0,
            "delta": {"role": "assistant", **delta},
            "finish_reason": "tool_calls" if call else "stop",
        }
        chunk = {"object": "chat.completion.chunk", "id": call.id if call else "end", "created": 0, "model": "scripted"}
        return plain_events(chunk | {"choices": [choice]}) + "data: [DONE]\n\n"


class GeminiContent:
    def tools(self, request: Json) -> Iterator[str]:
        for group in request.get("tools", []):
            yield from (function["name"] for function in group.get("functionDeclarations", []))

    def results(self, request: Json) -> Iterator[Any]:
        for content in request["contents"]:
            yield from (part["functionResponse"]["response"] for part in content["parts"] if "functionResponse" in part)

    def stream(self, call: Call | None) -> str:
        part = {"functionCall": {"name": call.tool, "args": call.arguments}} if call else {"text": LAST_WORDS}
        return plain_events({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})


BY_PATH_ENDING: dict[str, Api] = {
    "/messages": AnthropicMessages(),
    "/responses": OpenAiResponses(),
    "/chat/completions": OpenAiChat(),
    ":streamGenerateContent": GeminiContent(),
}
