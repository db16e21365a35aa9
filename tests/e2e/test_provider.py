"""Sign-in and refresh against a real authorization server, `oidc-provider`, for an MCP server that checks tokens."""

import json
import os
import shlex
import sys
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest

from rig import BINARY, HERE, LEGACY, Proxy, Rig, free_port, http, until
from sdk_clients import NODE, text_of

SCOPE = "notes:read"
# Basic authentication has to escape these characters.
SECRET = "a secret: with+odd/characters&100%"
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
        process = self.rig.spawn("provider", [*NODE, HERE / "provider.mjs", json.dumps(settings)])
        until(lambda: process.poll() is not None or http("GET", f"{self.issuer}/jwks")[0] == 200, "the provider")
        assert process.poll() is None, (self.rig.folder / "provider.log").read_text()

    def login(self) -> None:
        folder = self.rig.folder
        config, trouble = folder / "proxy.json", folder / "browser.log"
        if not config.exists():
            config.write_text(json.dumps(self.config))
        trouble.write_text("")
        browser = shlex.join([sys.executable, str(HERE / "provider_browser.py"), str(trouble)])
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


@pytest.fixture
def site(rig: Rig) -> Iterator[Site]:
    site = Site(rig)
    threading.Thread(target=site.server.serve_forever, args=[0.05], daemon=True).start()
    yield site
    site.server.shutdown()
    site.server.server_close()


def whoami(proxy: Proxy) -> Any:
    response = proxy.call("notes__whoami")
    assert "result" in response and not response["result"].get("isError"), response
    return json.loads(text_of(response["result"]))


def auth_method(exchange: Any) -> str:
    if exchange["headers"].get("authorization", "").startswith("Basic "):
        return "client_secret_basic"
    return "client_secret_post" if "client_secret" in exchange["form"] else "none"


def assert_rotated(site: Site, refreshes: int) -> None:
    """After one sign-in there were this many refreshes, each with the token that the one before had returned."""
    exchanges = site.exchanges()
    assert [it["form"]["grant_type"] for it in exchanges] == ["authorization_code"] + ["refresh_token"] * refreshes
    issued = [it["reply"]["refresh_token"] for it in exchanges]
    assert len(set(issued)) == len(issued)
    assert [it["form"]["refresh_token"] for it in exchanges[1:]] == issued[:-1]


def registered(method: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `oauth` settings for a client that was registered by hand, and the provider's record of it."""
    redirect = f"http://localhost:{free_port()}/oauth/done"
    oauth = {"clientId": "sidecar", "redirectUri": redirect, "authMethod": method}
    client = {
        "client_id": "sidecar",
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "token_endpoint_auth_method": method,
    }
    if method == "none":
        return oauth, client
    return oauth | {"clientSecret": SECRET}, client | {"client_secret": SECRET}


def test_the_proxy_registers_signs_in_and_keeps_up_with_rotation(site: Site) -> None:
    site.start(oauth=True)
    site.login()
    proxy = site.proxy()
    assert whoami(proxy)["sub"] == "ada"

    site.refuse_access_token()
    with ThreadPoolExecutor(8) as callers:
        assert [claims["sub"] for claims in callers.map(whoami, [proxy] * 8)] == ["ada"] * 8

    proxy.process.terminate()
    proxy.process.wait(60)
    site.refuse_access_token()
    assert whoami(site.proxy())["sub"] == "ada"

    assert_rotated(site, refreshes=2)
    assert all(it["headers"].get("user-agent") for it in site.exchanges())


def test_a_token_that_has_expired_is_replaced(site: Site) -> None:
    site.start(oauth=True, first_token_seconds=1)
    site.login()
    until(lambda: not site.introspect(site.latest("access_token"))["active"], "the token to expire")

    assert whoami(site.proxy())["sub"] == "ada"
    assert_rotated(site, refreshes=1)


def test_a_provider_that_wants_consent_to_offline_access_gives_a_refresh_token(site: Site) -> None:
    """This is the provider's default. As OpenID Connect says, it ignores that scope without `prompt=consent`."""
    site.start(oauth=True, needs_offline_access=True)
    site.login()
    site.refuse_access_token()

    assert whoami(site.proxy())["sub"] == "ada"
    assert_rotated(site, refreshes=1)


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post", "none"])
def test_a_client_registered_by_hand_authenticates_as_configured(site: Site, method: str) -> None:
    oauth, client = registered(method)
    site.start(oauth, client)
    site.login()
    proxy = site.proxy()
    for _ in range(2):
        site.refuse_access_token()
        claims = whoami(proxy)
        assert (claims["sub"], claims["client_id"]) == ("ada", "sidecar")

    assert_rotated(site, refreshes=2)
    assert site.exchanges()[0]["form"]["redirect_uri"] == oauth["redirectUri"]
    # The provider takes a secret in either place, so only its record shows which was used.
    assert {auth_method(it) for it in site.exchanges()} == {method}


@pytest.mark.parametrize("method", [None, "client_secret_basic", "client_secret_post"])
def test_client_credentials_use_the_discovered_resource_and_scope(site: Site, method: str | None) -> None:
    oauth = {"grant": "client_credentials", "clientId": "robot", "clientSecret": SECRET}
    client = {"client_id": "robot", "client_secret": SECRET, "grant_types": ["client_credentials"], **NO_BROWSER}
    site.start(oauth | ({"authMethod": method} if method else {}), client)
    proxy = site.proxy()
    assert whoami(proxy)["client_id"] == "robot"
    site.refuse_access_token()
    assert whoami(proxy)["client_id"] == "robot"

    asked = [(it["form"]["resource"], it["form"]["scope"], auth_method(it)) for it in site.exchanges()]
    assert asked == [(site.resource, SCOPE, method or "client_secret_basic")] * 2


def test_a_revoked_refresh_token_calls_for_a_new_sign_in(site: Site) -> None:
    site.start(oauth=True)
    site.login()
    proxy = site.proxy()
    client_id = whoami(proxy)["client_id"]

    # This ends the grant's access tokens too.
    site.post("/token/revocation", token=site.latest("refresh_token"), client_id=client_id)
    for _ in range(2):
        result = proxy.call("notes__whoami")["result"]
        failure = result["_meta"]["mcp-sidecar/error"]
        assert (failure["code"], failure["outcome"]) == ("MCP_AUTH_REQUIRED", "not_sent")
        assert "mcp-sidecar login notes" in text_of(result)
    assert [it["reply"].get("error") for it in site.exchanges()] == [None, "invalid_grant"]

    site.login()
    until(lambda: not proxy.call("notes__whoami")["result"].get("isError"), "the proxy to use the new sign-in")
    assert whoami(proxy)["sub"] == "ada"
