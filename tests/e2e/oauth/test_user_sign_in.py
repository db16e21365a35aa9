"""Users sign in to a real authorization server in Chromium, and each then calls with their own token."""

import json
import re
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest
from playwright.sync_api import Browser, Page, expect

from oauth.provider_site import SCOPE, Site
from rig import Proxy, free_port, until
from sdk.clients import text_of

# The provider's pages import a font from the web.
ELSEWHERE = re.compile(r"^(?!http://(127\.0\.0\.1|localhost):)")

Visit = Callable[[str], Page]


@dataclass
class User:
    proxy: Proxy
    name: str

    @property
    def account(self) -> str:
        """Their name at the provider, which the proxy is never told."""
        return f"{self.name}@notes.test"

    def tools(self) -> list[str]:
        listed = self.proxy.request("tools/list", {}, {"X-Mcp-User": self.name})
        return [tool["name"] for tool in listed["result"]["tools"]]

    def call(self, tool: str, **arguments: str) -> Any:
        return self.proxy.call(f"notes__{tool}", arguments, headers={"X-Mcp-User": self.name})["result"]

    def whoami(self) -> str:
        result = self.call("whoami")
        assert not result.get("isError"), result
        return str(json.loads(text_of(result))["sub"])

    def link(self) -> str:
        """The link that a call is refused with."""
        failure = self.call("whoami")["_meta"]["mcp-sidecar/error"]
        assert (failure["code"], failure["outcome"]) == ("MCP_AUTH_REQUIRED", "not_sent")
        return str(failure["signInUrl"])


@pytest.fixture
def visit(browser: Browser) -> Iterator[Visit]:
    """Opens an address in a browser with no cookies, as another person's would be."""

    def visit(url: str) -> Page:
        page = browser.new_page()
        page.route(ELSEWHERE, lambda route: route.abort())
        page.goto(url)
        return page

    yield visit
    for context in browser.contexts:
        context.close()


def serve(site: Site, **provider_settings: Any) -> Proxy:
    site.start({"perUser": True}, **provider_settings)
    port = free_port()
    # To a browser this is another site than the provider's, so the rules for cookies across sites apply.
    site.config["sidecar"]["publicUrl"] = f"http://localhost:{port}"
    return site.rig.proxy(site.config, port=port)


def pass_the_provider(page: Page, account: str) -> None:
    page.get_by_placeholder("Enter any login").fill(account)
    page.get_by_placeholder("and password").fill("any")
    page.get_by_role("button", name="Sign-in").click()
    expect(page.get_by_role("heading", name="Authorize")).to_be_visible()
    page.get_by_role("button", name="Continue").click()


def fetch_code(consent: Page, account: str) -> str:
    consent.get_by_role("button", name="Continue").click()
    pass_the_provider(consent, account)
    return consent.locator("#code").inner_text()


def tokens(site: Site, grant_type: str) -> list[Any]:
    return [it["reply"] for it in site.exchanges() if it["form"]["grant_type"] == grant_type]


def test_two_users_each_call_with_their_own_token_through_a_refresh(site: Site, visit: Visit) -> None:
    proxy = serve(site, needs_offline_access=True)
    ada, bob = users = [User(proxy, "ada"), User(proxy, "bob")]

    for user in users:
        assert user.tools() == ["notes__sign_in"]
        page = visit(user.link())
        expect(page.get_by_role("heading")).to_have_text("Sign in to notes")
        expect(page.get_by_role("definition")).to_contain_text([user.name, "127.0.0.1", SCOPE])
        assert not user.call("sign_in", code=fetch_code(page, user.account)).get("isError")
        assert user.tools() == ["notes__whoami"]
    assert [user.whoami() for user in users] == [ada.account, bob.account]

    first = tokens(site, "authorization_code")
    for refreshes, issued in enumerate(first, start=1):
        site.refused_tokens.add(issued["access_token"])
        assert [user.whoami() for user in users] == [ada.account, bob.account]
        assert len(tokens(site, "refresh_token")) == refreshes
    assert [it["form"]["refresh_token"] for it in site.exchanges()[2:]] == [it["refresh_token"] for it in first]


def test_a_token_that_expires_before_its_code_is_given_is_replaced(site: Site, visit: Visit) -> None:
    ada = User(serve(site, first_token_seconds=1), "ada")
    code = fetch_code(visit(ada.link()), ada.account)
    until(lambda: not site.introspect(site.latest("access_token"))["active"], "the token to expire")

    assert not ada.call("sign_in", code=code).get("isError")
    assert ada.whoami() == ada.account
    assert len(tokens(site, "refresh_token")) == 1


def test_a_link_opened_by_someone_else_signs_nobody_in(site: Site, visit: Visit) -> None:
    proxy = serve(site)
    ada, bob = User(proxy, "ada"), User(proxy, "bob")
    link = ada.link()
    code = fetch_code(visit(link), bob.account)

    assert bob.call("sign_in", code=code)["isError"]
    assert ada.tools() == bob.tools() == ["notes__sign_in"]
    expect(visit(link).get_by_role("heading")).to_have_text("This sign-in can't go on")


def test_a_platform_signs_its_users_in_and_out(site: Site, visit: Visit) -> None:
    proxy = serve(site)
    ada, bob = users = [User(proxy, "ada"), User(proxy, "bob")]
    return_to = f"{site.origin}/platform"

    for user in users:
        page = visit(
            proxy.admin("POST", "/servers/notes/login", {"user": user.name, "returnTo": return_to})["signInUrl"]
        )
        pass_the_provider(page, user.account)
        page.wait_for_url(f"{return_to}?code=*")
        [code] = urllib.parse.parse_qs(urllib.parse.urlsplit(page.url).query)["code"]
        assert user.tools() == ["notes__sign_in"]
        proxy.admin("POST", "/servers/notes/login/confirm", {"user": user.name, "code": code}, expect=204)
    assert [user.whoami() for user in users] == [ada.account, bob.account]

    proxy.admin("POST", "/servers/notes/logout", {"user": ada.name}, expect=204)
    assert ada.tools() == ["notes__sign_in"] and ada.link()
    assert bob.whoami() == bob.account
