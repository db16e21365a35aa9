"""A model on loopback that asks for tool calls one by one, and notes what it was shown."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import urlsplit

from clients.long_calls import steps_done
from clients.real.model_apis import BY_PATH_ENDING, Api, Call, Json


@dataclass
class Seen:
    """The tools of the first request that had any, and each call's result as JSON text."""

    tools: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        """The last one, or nothing."""
        return self.results[-1] if self.results else ""


@dataclass
class Model:
    """One that `insists` calls a tool even if it isn't on offer. It repeats a call only if the proxy tells it to.

    With `may_end`, it keeps back its last words until that is set, and so keeps the application running.
    """

    calls: list[Call]
    insists: bool = False
    may_end: Event | None = None
    seen: Seen = field(default_factory=Seen)

    def answer(self, api: Api, request: Json) -> str:
        """Calls nothing if no tool is on offer, as in a request for a title."""
        tools, results = list(api.tools(request)), list(api.results(request))
        self.seen.tools = self.seen.tools or tools
        if results:
            self.seen.results = [json.dumps(result) for result in results]
        done = steps_done([json.dumps(result) for result in results])
        if done >= len(self.calls):
            if self.may_end:
                self.may_end.wait()
            return api.stream(None)
        # A repeated call needs an ID of its own.
        call = Call(self.calls[done].tool, self.calls[done].arguments)
        return api.stream(call if call.tool in tools or (tools and self.insists) else None)


@contextmanager
def serving(answer: Callable[[Api, Json], str]) -> Iterator[str]:
    """Serves the model APIs, and yields their base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
            api = next((api for ending, api in BY_PATH_ENDING.items() if path.endswith(ending)), None)
            if api is None:
                self.send_error(404)
                return
            stream = answer(api, json.loads(body)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(stream)))
            self.end_headers()
            self.wfile.write(stream)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
