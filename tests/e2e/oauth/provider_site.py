"""A real authorization server, `oidc-provider`, and an MCP server that checks its tokens."""

import json
import os
import shlex
import sys
import urllib.parse
import urllib.request
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rig import BINARY, E2E, LEGACY, Proxy, Rig, free_port, http, until
from sdk.clients import NODE

SCOPE = "notes:read"
SERVER_CREDENTIALS = {"client_id": "notes-server", "client_secret": "the server's own secret"}
NO_BROWSER: dict[str, Any] = {"response_types": [], "redirect_uris": []}


class Site:
    """The provider, an MCP server named `notes` that trusts it, and the commands of a proxy in front of that."""

    def __init__(self, rig: Rig) -> None:
        self.rig, self.provider_port = rig, free_port()
        self.issuer = f"http://127.0.0.1:{self.provider_port}"
        self.server = ThreadingHTTPServer(("127.0.0.1", free_port()), lambda *arguments: Notes(self, *arguments))
        self.origin = f"http://127.0.0.1:{self.server.server_port}"
        # The resource is not the server's URL, so a client can only know it from the metadata.
        self.resource, self.url = f"{self.origin}/notes", f"{self.origin}/notes/mcp"
        self.refused_tokens: set[str] = set()
        self.config: dict[str, Any] = {}

    def start(
        self,
        oauth: Any,
        client: Mapping[str, Any] | None = None,
        first_token_seconds: int = 3600,
        needs_offline_access: bool = False,
    ) -> None:
        """Starts the provider. It takes registrations unless it is given a client."""
        self.config = {"mcpServers": {"notes": {"url": self.url, "oauth": oauth}}, "sidecar": {"discoveryWait": "60s"}}
        on = {"enabled": True}
        features = {"clientCredentials": on, "introspection": on, "revocation": on}
        configuration = {
            "clients": [SERVER_CREDENTIALS | NO_BROWSER | {"grant_types": []}, *([client] if client else [])],
            "features": features | {"registration": {"enabled": not client}},
            "scopes": ["openid", "offline_access", SCOPE],
            # The provider ends the whole grant if a replaced refresh token is used again.
            "rotateRefreshToken": True,
        }
        settings = {
            "port": self.provider_port,
            "resource": self.resource,
            "scope": SCOPE,
            "firstTokenSeconds": first_token_seconds,
            "needsOfflineAccess": needs_offline_access,
            "configuration": configuration,
        }
        process = self.rig.spawn("provider", [*NODE, E2E / "oauth/provider.mjs", json.dumps(settings)])
        until(lambda: process.poll() is not None or http("GET", f"{self.issuer}/jwks")[0] == 200, "the provider")
        assert process.poll() is None, (self.rig.folder / "provider.log").read_text()

    def login(self) -> None:
        folder = self.rig.folder
        config, trouble = folder / "proxy.json", folder / "browser.log"
        if not config.exists():
            config.write_text(json.dumps(self.config))
        trouble.write_text("")
        browser = shlex.join([sys.executable, str(E2E / "oauth/provider_browser.py"), str(trouble)])
        argv = [str(BINARY), "login", "notes", "--config", str(config), "--state-dir", str(folder / "proxy-state")]
        process = self.rig.spawn("login", argv, env=os.environ | {"BROWSER": browser})
        until(lambda: process.poll() is not None or trouble.read_text(), "the sign-in")
        assert process.poll() == 0, (folder / "login.log").read_text() + trouble.read_text()

    def proxy(self) -> Proxy:
        return self.rig.proxy(self.config)

    def exchanges(self) -> list[Any]:
        """The `headers`, `form` and `reply` of each request to the token endpoint."""
        return [json.loads(line) for line in (self.rig.folder / "exchanges.jsonl").read_text().splitlines()]

    def latest(self, token: str) -> str:
        return str([it["reply"][token] for it in self.exchanges() if token in it["reply"]][-1])

    def refuse_access_token(self) -> None:
        """Makes the server answer the latest token with 401, as if it had expired."""
        self.refused_tokens.add(self.latest("access_token"))

    def post(self, path: str, **form: str) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.issuer + path, urllib.parse.urlencode(form).encode(), timeout=60) as response:
            return bytes(response.read())

    def introspect(self, token: str) -> Any:
        return json.loads(self.post("/token/introspection", token=token, **SERVER_CREDENTIALS))


class Notes(BaseHTTPRequestHandler):
    """A legacy MCP server. Its one tool returns what the provider says about the caller's token."""

    def __init__(self, site: Site, *arguments: Any) -> None:
        self.site = site
        super().__init__(*arguments)

    def answer(self, status: int, body: Any = None, headers: Mapping[str, str] | None = None) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        standard = {"Content-Type": "application/json", "Content-Length": str(len(data)), "Connection": "close"}
        for name, value in {**standard, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def claims(self) -> Any:
        """The claims of a good token. Without one, it answers 401 and returns nothing."""
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        claims = self.site.introspect(token) if token and token not in self.site.refused_tokens else {}
        if claims.get("active") and claims.get("aud") == self.site.resource and SCOPE in claims.get("scope", ""):
            return claims
        metadata = f"{self.site.origin}/.well-known/oauth-protected-resource/notes/mcp"
        self.answer(401, headers={"WWW-Authenticate": f'Bearer resource_metadata="{metadata}"'})
        return None

    def do_GET(self) -> None:
        site = self.site
        if self.path == "/.well-known/oauth-protected-resource/notes/mcp":
            metadata = {"resource": site.resource, "authorization_servers": [site.issuer], "scopes_supported": [SCOPE]}
            self.answer(200, metadata)
        elif self.path.startswith("/platform?"):
            self.answer(200, "A platform's own page, where a sign-in can end.")
        elif self.path != "/notes/mcp":
            self.answer(404)
        else:
            self.answer(405)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not (claims := self.claims()):
            return
        identity = {"name": "notes", "version": "1"}
        results = {
            "initialize": {"protocolVersion": LEGACY, "capabilities": {"tools": {}}, "serverInfo": identity},
            "ping": {},
            "tools/list": {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": json.dumps(claims)}]},
        }
        if "id" not in request:
            self.answer(202)
        elif request["method"] in results:
            self.answer(200, {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]})
        else:
            self.answer(200, {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "Unknown"}})
