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
from contextlib import ExitStack, contextmanager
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

# These are below the kernel's ephemeral ports, so no outgoing connection takes one before its server has.
PORTS = range(11_000, 32_000)
PORTS_IN_A_BLOCK = 200

T = TypeVar("T")


def _bind(port: int) -> socket.socket | None:
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def _own_ports() -> Iterator[int]:
    """Tests run in several processes at once. Each claims a block of ports by holding on to the block's first."""
    with ExitStack() as claims:
        for first in PORTS[::PORTS_IN_A_BLOCK]:
            if not (claim := _bind(first)):
                continue
            claims.enter_context(claim)
            for port in range(first + 1, first + PORTS_IN_A_BLOCK):
                if probe := _bind(port):
                    probe.close()
                    yield port


_ports, _ports_lock = _own_ports(), threading.Lock()


def free_port() -> int:
    """A port that no other test is given, so a server may bind it late, or stop and come back on it."""
    with _ports_lock:
        return next(_ports)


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
