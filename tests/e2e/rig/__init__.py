"""Starts the proxy and its peers on loopback, and ends them afterwards."""

import json
import os
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

E2E = Path(__file__).resolve().parents[1]
ROOT = E2E.parents[1]
TOOLS = Path(os.environ.get("E2E_TOOLS", ROOT / "target/e2e"))
BINARY = Path(os.environ.get("MCP_SIDECAR_BIN", ROOT / "target/debug/mcp-sidecar")).resolve()
ADMIN_TOKEN = "admin-token-for-tests-0123456789"
DEMO = {"command": "${self}", "args": ["demo-server"]}
MODERN, LEGACY = "2026-07-28", "2025-11-25"
CONFORMANCE_SUITE = E2E / "node_modules/@modelcontextprotocol/conformance"

T = TypeVar("T")
_given_ports: set[int] = set()


def free_port() -> int:
    """Never the same port twice: one handed out earlier may not be bound yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def until(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def http(method: str, url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The status and text of one exchange. The status is 0 if nothing answers."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})}, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


@contextmanager
def serving(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    """Answers HTTP requests from a thread, and yields the origin."""
    with ThreadingHTTPServer(("127.0.0.1", free_port()), handler) as server:
        # Clients open many connections at once.
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclass
class Proxy:
    process: subprocess.Popen[bytes]
    config: Path
    port: int
    ops_port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/mcp"

    @property
    def ops(self) -> str:
        return f"http://127.0.0.1:{self.ops_port}"

    def admin(self, method: str, path: str, body: Any = None, expect: int | None = None) -> Any:
        status, text = http(method, f"{self.ops}/api/v1{path}", body, {"Authorization": f"Bearer {ADMIN_TOKEN}"})
        assert status == expect if expect else 200 <= status < 300, f"{method} {path}: {status} {text}"
        return json.loads(text) if text else None

    def request(self, method: str, params: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Any:
        """One modern request. Returns the whole JSON-RPC response."""
        terms = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
        params = {**params, "_meta": terms | params.get("_meta", {})}
        mirrored = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method, **(headers or {})}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.loads(http("POST", self.url, message, mirrored)[1])

    def call(self, tool: str, arguments: Any = None, meta: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        params = {"name": tool, "arguments": arguments or {}, "_meta": meta or {}}
        return self.request("tools/call", params, {"Mcp-Name": tool, **(headers or {})})

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series of a metric, given by its full name, that carry these labels."""
        series = (line.rsplit(" ", 1) for line in http("GET", f"{self.ops}/metrics")[1].splitlines())
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(v) for s, v in series if s.partition("{")[0] == name and all(it in s for it in wanted))


@dataclass
class Rig:
    """One test's folder and processes. Their output goes to `NAME.log` in that folder."""

    folder: Path
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)
    reservations: list[socket.socket] = field(default_factory=list)

    def reserve_port(self) -> int:
        """A port for a server that comes and goes. No outgoing connection borrows it meanwhile."""
        # A server that also sets SO_REUSEADDR can bind beside a socket that doesn't listen.
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port := free_port()))
        self.reservations.append(holder)
        return port

    def spawn(self, name: str, argv: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            defaults: dict[str, Any] = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.processes.append(subprocess.Popen(argv, **(defaults | options)))
        return self.processes[-1]

    def proxy(
        self,
        config: Mapping[str, Any],
        env: Mapping[str, str] | None = None,
        name: str = "proxy",
        port: int | None = None,
        inherited: Mapping[str, str] = os.environ,
        **options: Any,
    ) -> Proxy:
        """Starts a proxy, and waits until it is ready. The `options` are those of `Popen`."""
        path, port, ops_port = self.folder / f"{name}.json", port or free_port(), free_port()
        path.write_text(json.dumps(config))
        own = {"MCP_SIDECAR_STATE_DIR": str(self.folder / f"{name}-state"), "MCP_SIDECAR_ADMIN_TOKEN": ADMIN_TOKEN}
        addresses = ["--listen", f"127.0.0.1:{port}", "--ops-listen", f"127.0.0.1:{ops_port}"]
        process = self.spawn(
            name, [BINARY, "serve", "--config", path, *addresses], env={**inherited, **own, **(env or {})}, **options
        )
        proxy = Proxy(process, path, port, ops_port)
        until(lambda: process.poll() is not None or http("GET", f"{proxy.ops}/readyz")[0] == 200, "the proxy")
        assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        return proxy

    def close(self) -> None:
        for process in reversed(self.processes):
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for holder in self.reservations:
            holder.close()
