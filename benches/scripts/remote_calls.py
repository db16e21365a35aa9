"""Measures calls to a distant server after a pause, directly and through the proxy. Prints a Markdown table.

    tests/e2e/install && cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run remote_calls

It needs Linux with user namespaces and /dev/net/tun, Python 3.11, 2 GiB of memory and about five minutes. All traffic
stays in two network namespaces of its own. The time of each call goes to stderr. BENCH_CALLS and BENCH_SEED change the
number of calls and their pauses.
"""

import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from subprocess import PIPE
from typing import NoReturn

import slow_link
from measuring import SCRIPTS, temporary_rig
from pooling import print_row
from rig import BINARY, E2E, TOOLS, Rig, free_port, until
from slow_link import FAR

CALLS = int(os.environ.get("BENCH_CALLS", 12))
SEED = int(os.environ.get("BENCH_SEED", 1))
SHORTEST_PAUSE, LONGEST_PAUSE = 6, 30

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
INSIDE = "--inside-namespaces"
PYTHON = [str(TOOLS / "python/bin/python"), "-B"]
# These are in the rig's folder, where every process starts.
CERTIFICATE, KEY = "certificate.pem", "key.pem"

# It runs as root because the namespace has no other user.
NGINX = """
daemon off;
master_process off;
user root;
pid %(port)d.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {
        listen %(host)s:%(port)d ssl http2;
        ssl_certificate %(certificate)s;
        ssl_certificate_key %(key)s;
        # The default only since nginx 1.23.4. TLS 1.2 would cost each new connection another round trip.
        ssl_protocols TLSv1.2 TLSv1.3;
        location / {
            proxy_pass http://%(host)s:%(behind)d;
            proxy_http_version 1.1;
            proxy_buffering off;
        }
    }
}
"""


def milliseconds_to_connect(port: int) -> float | None:
    began = time.perf_counter()
    with socket.socket() as probe:
        return None if probe.connect_ex((FAR, port)) else (time.perf_counter() - began) * 1000


@dataclass
class Servers:
    """Starts servers at the far end of the link. Each logs its requests to `server-PORT.log`."""

    rig: Rig
    at_far_end: Sequence[str]

    def uvicorn(self, port: int) -> None:
        self._start(f"server-{port}", port, *PYTHON, SCRIPTS / "remote_server.py", FAR, str(port), CERTIFICATE, KEY)

    def node(self, port: int) -> None:
        self._start(f"server-{port}", port, "node", SCRIPTS / "remote_server.mjs", FAR, str(port), CERTIFICATE, KEY)

    def nginx(self, port: int) -> None:
        behind, config = free_port(), self.rig.folder / f"nginx-{port}.conf"
        self._start(f"server-{port}", behind, *PYTHON, SCRIPTS / "remote_server.py", FAR, str(behind))
        config.write_text(NGINX % {"host": FAR, "port": port, "behind": behind, "certificate": CERTIFICATE, "key": KEY})
        self._start(f"nginx-{port}", port, "nginx", "-p", self.rig.folder, "-c", config, "-e", "stderr")

    def _start(self, name: str, port: int, *argv: str | Path) -> None:
        process = self.rig.spawn(name, [*self.at_far_end, *argv])
        until(lambda: process.poll() is not None or milliseconds_to_connect(port), name)
        assert process.poll() is None, (self.rig.folder / f"{name}.log").read_text()


SERVERS: dict[str, Callable[[Servers, int], None]] = {
    "Python SDK on uvicorn": Servers.uvicorn,
    "TypeScript SDK on Node": Servers.node,
    "Python SDK behind nginx": Servers.nginx,
}
CLIENTS = {
    "Python": [*PYTHON, str(SCRIPTS / "remote_client.py")],
    "TypeScript": ["node", str(SCRIPTS / "remote_client.mjs")],
}


@dataclass
class Route:
    """A client with a server of its own, and perhaps a proxy of its own between them."""

    folder: Path
    port: int
    client: subprocess.Popen[bytes]
    milliseconds: list[float] = field(default_factory=list)
    # What the server saw from the start of the first call, which isn't timed, to the start of the last.
    seen: Counter[str] = field(default_factory=Counter)

    def call(self, message: str) -> float:
        assert self.client.stdin
        self.client.stdin.write(f"{message}\n".encode())
        self.client.stdin.flush()
        return float(self.next_line())

    def next_line(self) -> bytes:
        assert self.client.stdout
        line = self.client.stdout.readline()
        assert line, (self.folder / f"client-{self.port}.log").read_text()
        return line

    def seen_so_far(self) -> Counter[str]:
        lines = map(str.split, (self.folder / "link.log").read_text().splitlines())
        events = Counter(line[1] for line in lines if line[0] == str(self.port))
        events["probe"] = (self.folder / f"server-{self.port}.log").read_text().count("OPTIONS /")
        return events

    def for_each_call(self, event: str) -> str:
        return f"{self.seen[event] / CALLS:.1f}"


def start_route(servers: Servers, server: str, client: str, is_proxied: bool) -> Route:
    rig, port = servers.rig, free_port()
    SERVERS[server](servers, port)
    url, certificate = f"https://{FAR}:{port}/mcp", str(rig.folder / CERTIFICATE)
    if is_proxied:
        url = rig.proxy({"mcpServers": {"s": {"url": url, "tls": {"ca": certificate}}}}, name=f"proxy-{port}").url
    env = {**os.environ, "SSL_CERT_FILE": certificate, "NODE_EXTRA_CA_CERTS": certificate}
    process = rig.spawn(f"client-{port}", [*CLIENTS[client], url], env=env, stdin=PIPE, stdout=PIPE)
    return Route(rig.folder, port, process)


def make_certificate(rig: Rig) -> None:
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=remote -addext subjectAltName=IP:{FAR}"
    more = ["-addext", "basicConstraints=critical,CA:FALSE", "-out", CERTIFICATE, "-keyout", KEY]
    subprocess.run(command.split() + more, check=True, capture_output=True, cwd=rig.folder)


def call_in_turns(routes: Sequence[Route]) -> None:
    """All routes get the same pauses. They take turns within the shortest one, so that no two calls share the cores."""
    pauses, turn = random.Random(SEED), SHORTEST_PAUSE / len(routes)
    round_begins = time.monotonic()
    for number in range(CALLS + 1):
        for position, route in enumerate(routes):
            time.sleep(max(0, round_begins + position * turn - time.monotonic()))
            if number == 0:
                route.seen.subtract(route.seen_so_far())
            elif number == CALLS:
                route.seen.update(route.seen_so_far())
            took = route.call(f"call {number}")
            if number > 0:
                route.milliseconds.append(took)
        round_begins += pauses.uniform(SHORTEST_PAUSE, LONGEST_PAUSE)


def report(rows: dict[tuple[str, str], tuple[Route, Route]]) -> None:
    times = ["Direct: median (mean)", "Proxied", "Ratio"]
    print_row("Server", "Client", *times, "Direct: connections", "Proxied: connections", "Resumed", "Probes")
    print("|---|---|" + "--:|" * 7)
    for names, (direct, proxied) in rows.items():
        waits = [f"{median(it.milliseconds):.0f} ({mean(it.milliseconds):.0f}) ms" for it in (direct, proxied)]
        of_medians, of_means = (of(proxied.milliseconds) / of(direct.milliseconds) for of in (median, mean))
        price = map(proxied.for_each_call, ("connection", "resumed", "probe"))
        print_row(*names, *waits, f"{of_medians:.2f} ({of_means:.2f})", direct.for_each_call("connection"), *price)
    for names, pair in rows.items():
        for way, route in zip(("direct", "proxied"), pair, strict=True):
            each = " ".join(f"{it:.0f}" for it in route.milliseconds)
            print(f"{', '.join(names)}, {way}: {each} ms; in all {dict(route.seen)}", file=sys.stderr)


def measure() -> None:
    with temporary_rig() as rig:
        make_certificate(rig)
        servers = Servers(rig, slow_link.created(rig))
        rows = {
            (server, client): (start_route(servers, server, client, False), start_route(servers, server, client, True))
            for server in SERVERS
            for client in CLIENTS
        }
        routes = [route for pair in rows.values() for route in pair]
        # A client that is still starting would take the cores from the others' calls.
        for route in routes:
            assert route.next_line() == b"ready\n"
        round_trip = median(milliseconds_to_connect(route.port) or 0 for route in routes)
        print(f"A TCP handshake takes {round_trip:.1f} ms", file=sys.stderr)
        call_in_turns(routes)
        report(rows)


def restart_in_namespaces() -> NoReturn:
    """The host's variables stay out, since an HTTP proxy that they name can't be reached from there."""
    env = {name: value for name, value in os.environ.items() if name.startswith("BENCH_")}
    env |= {"MCP_SIDECAR_BIN": str(BINARY), "E2E_TOOLS": str(TOOLS.resolve()), "PYTHONPATH": str(E2E)}
    env["PATH"] = f"{TOOLS.resolve()}/conda/bin:{os.environ['PATH']}:/usr/sbin"
    os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, "-B", __file__, INSIDE], env)


if __name__ == "__main__":
    assert (E2E / "node_modules").exists(), "run tests/e2e/install first"
    if sys.argv[1:] != [INSIDE]:
        restart_in_namespaces()
    measure()
