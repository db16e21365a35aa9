"""Starts a proxy for each way in and each feature that `features.py` measures."""

import asyncio
import base64
import json
import ssl
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from clients.windows.client import Client
from load import http1
from load.client import Caller, Connection, Response
from measuring import SCRIPTS
from rig import ADMIN_TOKEN, BINARY, Rig, free_port, serving, until

Json = dict[str, Any]

SERVER_COMMAND = [sys.executable, "-S", str(SCRIPTS / "features_server.py")]
SERVER = {"command": SERVER_COMMAND[0], "args": SERVER_COMMAND[1:]}
TOOL = "s__echo"
PAGE_CHARS = 20_000
LARGE_BYTES = 300_000


@dataclass
class Setup:
    # The processes whose CPU time counts.
    pids: Sequence[int]
    # Calls the tool with these arguments, and returns its result.
    call: Callable[[Json], Awaitable[Json]]
    is_paged: bool = False
    large_bytes: int = LARGE_BYTES


class StdioClient(Client):
    def result(self, tool: str, arguments: Json) -> Json:
        """The whole result, where `call` returns only its text."""
        return dict(self._request("tools/call", {"name": tool, "arguments": arguments}))


class Peers(BaseHTTPRequestHandler):
    """The hooks, the collector of traces and the issuer of JWTs."""

    # Connections stay open and answers leave at once, as with a real service.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    requests: Counter[str] = Counter()
    public_keys = b""

    def do_GET(self) -> None:
        self.answer(self.public_keys)

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(b"" if self.path == "/v1/traces" else b"{}")

    def answer(self, body: bytes) -> None:
        self.requests[self.path] += 1
        self.wfile.write(http1.head("HTTP/1.1 200 OK", {"Content-Length": len(body)}) + body)


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Setups:
    """Each setup has a proxy of its own, which lasts until `cleanup` closes."""

    def __init__(self, rig: Rig, cleanup: ExitStack) -> None:
        self.rig, self.cleanup = rig, cleanup
        self.peers = cleanup.enter_context(serving(Peers))
        # One key serves both TLS and the JWT.
        self.openssl(
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1"
            " -out cert.pem -keyout key.pem"
        )

    async def ways_in(self) -> dict[str, Setup]:
        return {
            "HTTP, legacy": await self.http("legacy"),
            "HTTP, modern": await self.http("modern", is_modern=True),
            "`serve --stdio`": self.serve_stdio(),
            "`attach`, proxy and shim": self.attach("attach"),
            "`attach --detach-after`, proxy and shim": self.attach("attach-detach", "--detach-after", "55s"),
            "The admin API's `POST /calls` (large is half the size)": await self.admin_api(),
        }

    async def features(self) -> dict[str, Setup]:
        keys = [{"key": uuid.uuid4().hex} for _ in range(1000)]
        issuer = {"issuer": self.peers, "audience": "proxy", "jwksUrl": f"{self.peers}/keys"}
        call_hook = {"url": f"{self.peers}/call"}
        result_hook = {"url": f"{self.peers}/result", "on": "result"}
        workspaces = {"root": "workspaces", "mountAs": "/workspace"}
        paging = await self.http("paging", {"profiles": {"default": {"maxResultChars": PAGE_CHARS}}})
        paging.is_paged = True
        return {
            "None": await self.http("plain"),
            "A static key among 1,000": await self.http("keys", {"auth": {"keys": keys}}, credential=keys[-1]["key"]),
            "A JWT": await self.http("jwt", {"auth": {"jwt": issuer}}, credential=self.issue_jwt()),
            "TLS": await self.tls(),
            "A `${header:…}` template": await self.http("template", server={"env": {"T": "${header:X-Mcp-Thread}"}}),
            "A hook on calls": await self.http("call-hook", {"hooks": [call_hook]}),
            "A hook on results": await self.http("result-hook", {"hooks": [result_hook]}),
            "An idempotency key": await self.http("keyed", is_keyed=True),
            "`detachAfter`": await self.http("detach", server={"detachAfter": "55s"}),
            "`maxResultChars`, first page": paging,
            "`mountAs`": await self.http(
                "mount", {"workspaces": workspaces}, server={"args": [*SERVER_COMMAND[1:], "${workspace}"]}
            ),
            "Traces": await self.http("traces", env={"OTEL_EXPORTER_OTLP_ENDPOINT": self.peers, "NO_PROXY": "*"}),
        }

    async def http(
        self,
        name: str,
        sidecar: Json | None = None,
        server: Json | None = None,
        env: dict[str, str] | None = None,
        credential: str | None = None,
        is_modern: bool = False,
        is_keyed: bool = False,
    ) -> Setup:
        proxy = self.rig.proxy({"mcpServers": {"s": SERVER | (server or {})}, "sidecar": sidecar or {}}, env, name)
        connection = self.cleanup.enter_context(await Connection.open(proxy.port))
        caller = Caller(credential=credential)
        if not is_modern:
            caller = await caller.initialize(connection)
        return http_setup(proxy.process.pid, connection, caller, is_keyed)

    async def tls(self) -> Setup:
        # `Rig.proxy` would wait in vain, since it asks over plain HTTP whether the proxy is ready.
        port = free_port()
        config = self.write_config("tls", {"tls": {"cert": "cert.pem", "key": "key.pem"}})
        addresses = ["--listen", f"127.0.0.1:{port}", "--ops-listen", "127.0.0.1:0"]
        process = self.rig.spawn("tls", [BINARY, "serve", "--config", config, *addresses], env=self.new_home("tls"))
        until(lambda: f"127.0.0.1:{port}" in (self.rig.folder / "tls.log").read_text(), "the proxy to listen")
        trust = ssl.create_default_context(cafile=self.rig.folder / "cert.pem")
        streams = await asyncio.open_connection("127.0.0.1", port, ssl=trust)
        connection = self.cleanup.enter_context(Connection(*streams))
        return http_setup(process.pid, connection, await Caller().initialize(connection))

    async def admin_api(self) -> Setup:
        proxy = self.rig.proxy({"mcpServers": {"s": SERVER}}, name="admin")
        # `Proxy.admin` would add the cost of a new connection to each call.
        connection = self.cleanup.enter_context(await Connection.open(proxy.ops_port))
        headers = {"Host": "127.0.0.1", "Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": "application/json"}

        async def call(arguments: Json) -> Json:
            body = json.dumps({"tool": TOOL, "arguments": arguments}).encode()
            head = http1.head("POST /api/v1/calls HTTP/1.1", {**headers, "Content-Length": len(body)})
            return result_of(await connection.ask(head + body))

        # The admin API refuses a body of more than 256 KiB.
        return Setup([proxy.process.pid], call, large_bytes=LARGE_BYTES // 2)

    def serve_stdio(self) -> Setup:
        argv = [str(BINARY), "serve", "--stdio", "--config", str(self.write_config("stdio"))]
        return self.stdio("stdio", argv, self.new_home("stdio"), TOOL)

    def attach(self, name: str, *flags: str) -> Setup:
        env = self.new_home(name)
        # The background proxy is not the rig's child, and would outlive it.
        self.cleanup.callback(lambda: subprocess.run([BINARY, "stop"], env=env, capture_output=True))
        shim = self.stdio(name, [str(BINARY), "attach", "--server", "s", *flags, "--", *SERVER_COMMAND], env, "echo")
        status = json.loads(subprocess.check_output([BINARY, "status", "--json"], env=env))
        return Setup([*shim.pids, status["pid"]], shim.call)

    def stdio(self, name: str, argv: Sequence[str], env: dict[str, str], tool: str) -> Setup:
        process = self.rig.spawn(name, argv, env=env, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        client = StdioClient(process)
        self.cleanup.callback(client.close)
        assert tool in client.greet_and_list()

        async def call(arguments: Json) -> Json:
            return client.result(tool, arguments)

        return Setup([process.pid], call)

    def write_config(self, name: str, sidecar: Json | None = None) -> Path:
        path = self.rig.folder / f"{name}.json"
        path.write_text(json.dumps({"mcpServers": {"s": SERVER}, "sidecar": sidecar or {}}))
        return path

    def new_home(self, name: str) -> dict[str, str]:
        """An environment that keeps a proxy away from the user's own config, state and background proxy."""
        home = self.rig.folder / name
        home.mkdir()
        return {"HOME": str(home), "MCP_SIDECAR_RUNTIME_DIR": str(home / "run")}

    def issue_jwt(self) -> str:
        """Has `Peers` publish the key, and returns a token that it signed."""
        modulus = bytes.fromhex(self.openssl("rsa -in key.pem -noout -modulus").decode().removeprefix("Modulus="))
        key = {"kty": "RSA", "kid": "1", "n": base64url(modulus), "e": "AQAB"}
        Peers.public_keys = json.dumps({"keys": [key]}).encode()
        claims = {"iss": self.peers, "aud": "proxy", "sub": "default", "exp": int(time.time()) + 3600}
        signed = ".".join(base64url(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
        return f"{signed}.{base64url(self.openssl('dgst -sha256 -sign key.pem', signed.encode()))}"

    def openssl(self, arguments: str, stdin: bytes = b"") -> bytes:
        argv = ["openssl", *arguments.split()]
        return subprocess.run(argv, input=stdin, cwd=self.rig.folder, capture_output=True, check=True).stdout


def http_setup(pid: int, connection: Connection, caller: Caller, is_keyed: bool = False) -> Setup:
    async def call(arguments: Json) -> Json:
        # A key that came again would get the stored result, and run nothing.
        meta = {"mcp-sidecar/idempotencyKey": uuid.uuid4().hex} if is_keyed else {}
        return result_of(await connection.ask(caller.call(TOOL, arguments, meta)))

    return Setup([pid], call)


def result_of(response: Response) -> Json:
    assert response.status == 200 and "result" in response.reply, response.body[:500]
    return dict(response.reply["result"])
