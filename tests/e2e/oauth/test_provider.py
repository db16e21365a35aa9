"""Sign-in and refresh against a real authorization server, `oidc-provider`, for an MCP server that checks tokens."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from oauth.provider_site import NO_BROWSER, SCOPE, Site
from rig import Proxy, free_port, until
from sdk.clients import text_of

# Basic authentication has to escape these characters.
SECRET = "a secret: with+odd/characters&100%"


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
