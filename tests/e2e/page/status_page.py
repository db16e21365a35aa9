"""Drives the status page in headless Chromium, for the `test_page*.py` files."""

import re
from collections.abc import Iterator
from typing import Any

import pytest
from playwright.sync_api import Browser, Locator, Page, Route, expect

from rig import ADMIN_TOKEN, Proxy, Rig, until

MAY_RUN_COMMANDS = {"sidecar": {"adminMayRunCommands": True}}
MARKUP = "<img src=x onerror=console.error(1)><b>bold</b>"
# Chromium logs each refusal by the API, which the page handles, and each request to a proxy that has stopped.
HANDLED = re.compile(r"Failed to load resource: (the server responded with a status of (4\d\d|503)|net::ERR_)")


@pytest.fixture(name="page")
def watched_page(browser: Browser, rig: Rig) -> Iterator[Page]:
    """Fails any test in which the page throws, logs, breaks its security policy or asks another origin."""
    page = browser.new_context().new_page()
    requests: list[str] = []
    complaints: list[str] = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda message: complaints.append(message.text))
    yield page
    origin = page.url.partition("#")[0]
    page.context.close()
    assert [text for text in complaints if not HANDLED.match(text)] == []
    assert [url for url in requests if not url.startswith(origin)] == []


def sign_in(page: Page, proxy: Proxy) -> None:
    page.goto(f"{proxy.ops}/#token={ADMIN_TOKEN}")
    expect(headline(page)).to_be_visible()


def total(page: Page, label: str) -> Locator:
    return page.locator("#totals div").filter(has=page.locator("dt", has_text=label))


def headline(page: Page) -> Locator:
    return total(page, "Need attention")


def open_tab(page: Page, name: str) -> None:
    page.get_by_role("link", name=name, exact=True).click()


def column(page: Page, title: str) -> Locator:
    """The cells under a title in the open tab's table."""
    return page.locator(f'td[data-label="{title}"]:visible')


def toast(page: Page) -> Locator:
    return page.locator("#toast")


def verdict(page: Page) -> Locator:
    return page.get_by_role("dialog").get_by_role("status")


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def press(within: Page | Locator, name: str) -> None:
    button(within, name).click()


def answer(page: Page, name: str) -> None:
    press(page.get_by_role("alertdialog"), name)


def server(page: Page, name: str) -> Locator:
    return page.locator(f'details[data-key="{name}"]')


def unfold(page: Page, name: str) -> Locator:
    server(page, name).locator("summary").click()
    return server(page, name)


def panel(server: Locator, title: str) -> Locator:
    return server.get_by_role("group", name=title)


def save_edit(page: Page) -> Any:
    """Returns the patch that the page sent."""
    with page.expect_request(lambda request: request.method == "PATCH") as sent:
        press(page, "Save")
    expect(page.get_by_role("dialog")).to_be_hidden()
    return sent.value.post_data_json


def press_and_hold(page: Page, within: Page | Locator, name: str, pattern: str) -> Route:
    """Presses a button, and returns its request, which waits until the test lets it go on."""
    held: list[Route] = []
    page.route(pattern, lambda route: held.append(route), times=1)
    press(within, name)
    # Playwright runs a route's handler only while it is being called.
    until(lambda: page.title() and held, f"a request to {pattern}")
    return held[0]
