"""A model behind OpenAI's Chat Completions and Responses APIs that does as its prompt says.

The prompt is a JSON list of `[tool, arguments]`. The model makes those calls one by one, and repeats one only if the
proxy tells it to. Its answer is then JSON too: the `tools` that it was offered, and the `results` as it was shown them.
"""

import json
from http.server import BaseHTTPRequestHandler
from typing import Any

from clients.long_calls import steps_done


def plain(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def next_step(messages: list[Any], tools: list[str], results: list[str]) -> dict[str, str] | str:
    """A call, or the answer."""
    script = json.loads(next(plain(it["content"]) for it in messages if it.get("role") == "user"))
    done = steps_done(results)
    if done == len(script):
        return json.dumps({"tools": tools, "results": results})
    tool, arguments = script[done]
    return {"name": tool, "arguments": json.dumps(arguments)}


def chat_completion(request: Any) -> dict[str, Any]:
    results = [plain(it["content"]) for it in request["messages"] if it["role"] == "tool"]
    step = next_step(request["messages"], [it["function"]["name"] for it in request.get("tools", [])], results)
    message: dict[str, Any] = {"role": "assistant", "content": step}
    if not isinstance(step, str):
        message |= {
            "content": None,
            "tool_calls": [{"id": f"call-{len(results)}", "type": "function", "function": step}],
        }
    choice = {"index": 0, "message": message, "finish_reason": "stop" if isinstance(step, str) else "tool_calls"}
    return {"object": "chat.completion", "created": 1, "choices": [choice]}


def response(request: Any) -> dict[str, Any]:
    results = [plain(it["output"]) for it in request["input"] if it.get("type") == "function_call_output"]
    step = next_step(request["input"], [it["name"] for it in request.get("tools", [])], results)
    item: dict[str, Any] = {"id": f"item-{len(results)}", "status": "completed"}
    if isinstance(step, str):
        text = {"type": "output_text", "text": step, "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": [text]}
    else:
        item |= {"type": "function_call", "call_id": f"call-{len(results)}", **step}
    return {"object": "response", "created_at": 1, "status": "completed", "output": [item]}


class Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = {"/chat/completions": chat_completion, "/responses": response}[self.path]
        body = json.dumps({"id": "reply", "model": request["model"], **api(request)}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
