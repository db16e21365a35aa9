"""Single calls to a chosen replica. Each is sent at once and read later, so it can wait in a frozen one's socket."""

import select
import socket
from http.client import HTTPResponse

from load.client import Caller, Response
from rig import Proxy

from .traffic import FOREVER, Call, outcome_of


class Probe:
    def __init__(self, replica: Proxy, call: Call, caller: Caller, is_keyed: bool, seconds: float = 0) -> None:
        self.call, self.caller = call, caller
        arguments = {"nonce": call.nonce, "scope": f"{caller.user}/{caller.thread}", "seconds": seconds}
        meta = {"mcp-sidecar/idempotencyKey": f"key-{call.nonce}"} if is_keyed else {}
        self.request = caller.call(call.tool, arguments, meta)
        # The secret of the process that has answered.
        self.mark: str | None = None
        self.send(replica)

    def send(self, replica: Proxy) -> None:
        self.socket = socket.create_connection(("127.0.0.1", replica.port), FOREVER)
        self.socket.sendall(self.request)

    def has_answer(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def finish(self) -> str:
        """Waits for the answer, and returns its outcome."""
        with self.socket, HTTPResponse(self.socket) as answer:
            answer.begin()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            self.response = Response(answer.status, headers, answer.read())
        self.call.outcomes.append(outcome := self._read(self.response))
        return outcome

    def repeat(self, replica: Proxy) -> str:
        self.send(replica)
        return self.finish()

    def _read(self, response: Response) -> str:
        # There is no such profile, or no such tool.
        if response.status == 404 or response.reply.get("error", {}).get("code") == -32602:
            return "not_sent"
        assert response.status == 200, response
        if response.failure:
            return str(response.failure["outcome"])
        self.mark = response.reply["result"].get("structuredContent", {}).get("mark")
        return outcome_of(self.call, response)
