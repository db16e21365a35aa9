"""The servers under soak, and the proxy in front of them."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from load.backends import HttpBackend, stdio_entry
from rig import Rig, until

CALL_TIMEOUT = 0.4
IDLE_TIMEOUT = 0.6
MAX_SESSIONS = 48
BLOCKING = "stdio-blocking"


@dataclass(frozen=True)
class Server:
    transport: str
    era: str
    isolation: str
    # More keys of its entry.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def refuses(self) -> bool:
        return self.settings.get("onReset") == "refuse"

    @property
    def holds_state(self) -> bool:
        return not self.settings.get("stateless") and (self.transport, self.era) != ("http", "modern")


Servers = dict[str, Server]

# Processes are dear to start, so it is over HTTP that the scopes are many.
SERVERS: Servers = {
    "stdio-legacy": Server("stdio", "legacy", "user", {"idleTimeout": IDLE_TIMEOUT}),
    "stdio-modern": Server("stdio", "modern", "shared"),
    BLOCKING: Server("stdio", "legacy", "shared", {"stateless": True, "maxSessions": 3}),
    "http-legacy": Server("http", "legacy", "thread"),
    "http-refusing": Server("http", "legacy", "user", {"onReset": "refuse", "idleTimeout": IDLE_TIMEOUT}),
    "http-modern": Server("http", "modern", "thread"),
    "http-both": Server("http", "both", "client"),
}


class Stage:
    def __init__(self, rig: Rig, workers: int) -> None:
        self.journal = rig.folder / "journal"
        self.remote: dict[str, HttpBackend] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        for name, server in SERVERS.items():
            arguments = [server.era, f"--journal={self.journal}", "--blocking" if name == BLOCKING else "--destructive"]
            if server.transport == "http":
                self.remote[name] = HttpBackend(rig, name, *arguments, "--keep-alive=1")
            entry = self.remote[name].entry() if name in self.remote else stdio_entry(name, *arguments)
            self.entries[name] = entry | {"isolation": server.isolation} | server.settings
        self.defaults = {"callTimeout": CALL_TIMEOUT, "maxCallTime": 2, "connectTimeout": 3, "maxConcurrentCalls": 8}
        self.settings = {
            "workers": workers,
            "maxSessions": MAX_SESSIONS,
            "queueTimeout": 0.1,
            "defaults": self.defaults,
        }
        self.config = {"mcpServers": self.entries, "sidecar": self.settings}
        # A first run saves the lists, so that the second begins with no session or socket: a baseline to return to.
        self.proxy = rig.proxy(self.config)
        self.await_service()
        self.proxy.process.terminate()
        self.proxy.process.wait()
        self.proxy = rig.proxy(self.config)
        self.reloads = {"ok": 0, "error": 0}

    def reload(self, is_broken: bool = False) -> None:
        """Replaces the config file, and waits until the proxy has noticed."""
        result, draft = "error" if is_broken else "ok", self.proxy.config.with_suffix(".new")
        self.reloads[result] += 1
        text = f"// Edit {sum(self.reloads.values())}\n{json.dumps(self.config)}"
        draft.write_text(text[:-1] if is_broken else text)
        draft.replace(self.proxy.config)
        counter = "mcp_sidecar_config_reloads_total"
        until(lambda: self.proxy.metric(counter, result=result) == self.reloads[result], "the reload")

    def await_service(self) -> None:
        def serves(server: str) -> bool:
            return self.proxy.call(f"{server}__tool1", {"nonce": "probe"}).get("result", {}).get("isError") is False

        for server in SERVERS:
            until(partial(serves, server), f"{server} to serve")

    def await_rest(self) -> None:
        """Lets every session time out. One that a lost lease keeps busy never would."""
        self.defaults["idleTimeout"] = 0.1
        self.reload()
        until(lambda: not self.proxy.admin("GET", "/sessions"), "the sessions to close")
