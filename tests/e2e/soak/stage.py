"""The servers under soak, and the proxy in front of them."""

import json
from functools import partial
from typing import Any

from load.backends import HttpBackend, stdio_entry
from rig import Rig, until

# Name: (transport, era, isolation).
Servers = dict[str, tuple[str, str, str]]

# Processes are dear to start, so it is over HTTP that the scopes are many.
SERVERS: Servers = {
    "stdio-legacy": ("stdio", "legacy", "user"),
    "stdio-modern": ("stdio", "modern", "shared"),
    "http-legacy": ("http", "legacy", "thread"),
    "http-modern": ("http", "modern", "thread"),
    "http-both": ("http", "both", "client"),
}
CALL_TIMEOUT = 0.4
MAX_SESSIONS = 48


class Stage:
    def __init__(self, rig: Rig, workers: int) -> None:
        self.journal = rig.folder / "journal"
        self.remote: dict[str, HttpBackend] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        for name, (transport, era, isolation) in SERVERS.items():
            arguments = [era, f"--journal={self.journal}"]
            if transport == "http":
                self.remote[name] = HttpBackend(rig, name, *arguments, "--keep-alive=1")
            entry = self.remote[name].entry() if transport == "http" else stdio_entry(name, *arguments)
            self.entries[name] = entry | {"isolation": isolation}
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
