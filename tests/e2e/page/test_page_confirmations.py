"""The status page's part in confirmation: showing the calls that wait, and deciding them."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import Locator, Page, expect

from page.status_page import (
    MARKUP,
    MAY_RUN_COMMANDS,
    button,
    column,
    headline,
    open_tab,
    panel,
    press,
    save_edit,
    sign_in,
    toast,
    unfold,
    verdict,
    watched_page,  # noqa: F401
)
from rig import BINARY, DEMO, MODERN, ROOT, Proxy, Rig, until

CONFIRMED = {"confirmTools": ["echo"], "confirmBy": "operator"}
SHOW_ALL = "Show all the arguments"
REVIEW = "Review the call to demo__echo"


@dataclass
class Callers:
    """Makes calls that wait for an operator."""

    proxy: Proxy
    pool: ThreadPoolExecutor

    def waiting(self) -> dict[str, str]:
        """The id of each user's waiting call."""
        return {call["user"]: call["id"] for call in self.proxy.admin("GET", "/confirmations")}

    def start(self, user: str, text: str = "hello") -> Future[Any]:
        reply = self.pool.submit(self.proxy.call, "demo__echo", {"text": text}, headers={"X-Mcp-User": user})
        until(lambda: user in self.waiting(), "the call to wait")
        return reply

    def start_raw(self, user: str, arguments: str) -> None:
        """Sends this very text, which `json.dumps` would respell."""
        terms = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
        params = {"name": "demo__echo", "arguments": "ARGUMENTS", "_meta": terms}
        message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "demo__echo"}
        headers |= {"X-Mcp-User": user, "Content-Type": "application/json"}
        request = Request(self.proxy.url, message.replace('"ARGUMENTS"', arguments).encode(), headers)
        self.pool.submit(lambda: build_opener(ProxyHandler({})).open(request).close())
        until(lambda: user in self.waiting(), "the call to wait")

    def deny(self, user: str) -> None:
        self.proxy.admin("POST", f"/confirmations/{self.waiting()[user]}/deny", {})


@pytest.fixture
def callers(rig: Rig) -> Iterator[Callers]:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO | CONFIRMED}})
    with ThreadPoolExecutor(4) as pool:
        callers = Callers(proxy, pool)
        yield callers
        for user in callers.waiting():
            callers.deny(user)


def rows(page: Page) -> Locator:
    return page.get_by_role("region", name="Waiting calls").get_by_role("listitem")


def decision(page: Page) -> Locator:
    return page.get_by_role("dialog", name="Allow demo__echo to run?")


def review(page: Page, user: str) -> Locator:
    press(rows(page).filter(has_text=f"for {user}"), REVIEW)
    return decision(page)


def test_a_waiting_call_shows_everywhere_and_is_approved_by_name(callers: Callers, page: Page) -> None:
    sign_in(page, callers.proxy)
    expect(headline(page)).to_contain_text("all is well")
    reply = callers.start("ada", MARKUP)
    expect(page).to_have_title("(1 waiting) mcp-sidecar")
    expect(headline(page)).to_contain_text("1 call waiting")
    for tab in ["Tools", "Sessions", "Calls"]:
        open_tab(page, tab)
        expect(rows(page)).to_be_visible()
    expect(rows(page)).to_contain_text(re.compile(r"demo__echo.*of demo, for ada.*\d (min|s) left"))

    dialog = review(page, "ada")
    expect(panel(dialog, "Arguments")).to_contain_text(MARKUP)
    dialog.get_by_label("Your name").fill("Grace")
    press(dialog, "Approve")
    expect(toast(page)).to_have_text("Approved the call to demo__echo.")
    assert reply.result()["result"]["content"][0]["text"] == MARKUP
    expect(page).to_have_title("mcp-sidecar")
    expect(headline(page)).to_contain_text("all is well")

    expect(column(page, "Tool")).to_contain_text("Confirmed by an operator (Grace)")
    expect(column(page, "Where the time went").get_by_role("img")).to_have_accessible_name(re.compile("confirm "))
    press(page, "Details of the call to demo__echo")
    expect(page.get_by_role("dialog")).to_contain_text("an operator (Grace)")

    callers.start("bob")
    page.reload()
    expect(review(page, "bob").get_by_label("Your name")).to_have_value("Grace")


def test_a_denial_tells_the_model_why_and_enter_decides_nothing(callers: Callers, page: Page) -> None:
    reply = callers.start("ada")
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    page.keyboard.press("Enter")
    dialog.get_by_label("Reason").fill("not today")
    page.keyboard.press("Enter")
    press(dialog, "Deny")
    result = reply.result()["result"]
    assert result["isError"] and "(not today)" in result["content"][0]["text"]

    callers.start("bob")
    expect(review(page, "bob").get_by_label("Reason")).to_have_value("")


def test_a_tried_tool_is_approved_with_its_exact_arguments(callers: Callers, page: Page) -> None:
    typed = '{"text": "h\N{HANGUL FILLER}i",\n "id": 12345678901234567891, "price": 1.10, "twice": 1, "twice": 2}'
    sign_in(page, callers.proxy)
    open_tab(page, "Tools")
    press(page, "Try demo__echo")
    trial = page.get_by_role("dialog", name="Try demo__echo")
    trial.get_by_label("Arguments").fill(typed)
    press(trial, "Call")
    press(trial, REVIEW)

    [call] = callers.proxy.admin("GET", "/confirmations")
    assert '12345678901234567891, "price": 1.10, "twice": 1, "twice": 2' in call["arguments"]
    shown = panel(decision(page), "Arguments").text_content() or ""
    assert shown == call["arguments"].replace("\N{HANGUL FILLER}", r"\u{3164}")
    assert "3164" in shown
    expect(page.get_by_text("Scroll it to read on")).to_be_hidden()
    press(decision(page), "Approve")
    expect(trial.get_by_role("status")).to_contain_text("It answered.")


def test_long_arguments_are_whole_and_leave_the_page_afterwards(callers: Callers, page: Page) -> None:
    callers.start("ada", "word " * 6_000 + "the end")
    [call] = callers.proxy.admin("GET", "/confirmations")
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    arguments = panel(dialog, "Arguments (30.0 kB, 1 line)")
    assert arguments.text_content() == call["arguments"]
    expect(dialog.get_by_text("Scroll it to read on")).to_be_visible()
    expect(button(dialog, SHOW_ALL)).to_have_count(0)
    expect(button(dialog, "Approve")).to_be_in_viewport()

    press(dialog, "Close")
    press(page, "Sign out")
    expect(page.locator("body")).not_to_contain_text("word word")
    expect(page).to_have_title("mcp-sidecar")


def invisible_characters() -> str:
    """All that the proxy escapes in the list of waiting calls."""
    source = (ROOT / "src/relay/confirmations.rs").read_text().partition("fn is_invisible")[2].partition("\n}")[0]
    ranges = re.findall(r"'\\u\{(\w+)\}'(?:\.\.='\\u\{(\w+)\}')?", source)
    assert ranges
    return "".join(chr(code) for low, high in ranges for code in range(int(low, 16), int(high or low, 16) + 1))


def saved(page: Page) -> str:
    with page.expect_download() as download:
        press(decision(page), "Download all the arguments")
    return download.value.path().read_text()


def test_cut_arguments_say_so_and_can_be_read_whole_and_exact(callers: Callers, page: Page) -> None:
    # The first part would end between the halves of the tag character.
    start = '{"text": "'.ljust(32 * 1024 - 1, "a")
    hidden = "\N{TAG LATIN CAPITAL LETTER A}" + invisible_characters()
    end = "b" * 40_000 + f'é{MARKUP}", "id": 12345678901234567891, "price": 1.10, "twice": 1, "twice": 2}}'
    whole = start + json.dumps(hidden)[1:-1] + end
    callers.start_raw("ada", start + hidden + end)
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    expect(dialog).to_contain_text(re.compile(r"The arguments are cut: this is only the start of 7\d\.\d kB"))
    expect(panel(dialog, "Arguments (only the start)")).not_to_contain_text("twice")

    press(dialog, SHOW_ALL)
    parts = []
    for number in (1, 2, 3):
        parts.append(panel(dialog, f"Arguments (part {number} of 3)").text_content() or "")
        press(dialog, "Next part")
    assert "".join(parts) == whole
    assert saved(page) == whole
    expect(button(dialog, "Approve")).to_be_in_viewport()
    press(dialog, "Approve")
    expect(toast(page)).to_have_text("Approved the call to demo__echo.")
    expect(page.locator("#decision")).not_to_contain_text("aaaa")


def test_huge_arguments_do_not_freeze_the_tab(callers: Callers, page: Page) -> None:
    callers.start_raw("ada", '{"text": "' + "a\N{ZERO WIDTH SPACE}" * 5_000_000 + 'the end"}')
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    expect(dialog).to_contain_text("only the start of 20.0 MB")
    page.evaluate("""() => {
        window.longest = 0;
        new PerformanceObserver((tasks) => {
            for (const task of tasks.getEntries()) window.longest = Math.max(window.longest, task.duration);
        }).observe({ type: "longtask" });
    }""")
    press(dialog, SHOW_ALL)
    press(dialog, "Previous part")
    expect(panel(dialog, "Arguments")).to_contain_text("the end")
    assert saved(page).count(r"a\u200b") == 5_000_000
    assert page.evaluate("window.longest") < 2000


def test_whole_arguments_that_fail_or_come_late_are_not_shown(callers: Callers, page: Page) -> None:
    callers.start("ada", "ada's " * 10_000)
    callers.start("bob", "bob's")
    page.route("**/arguments", lambda route: route.fulfill(status=503, json={"error": "no answer"}))
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    press(dialog, SHOW_ALL)
    expect(verdict(page)).to_have_text("no answer")
    expect(dialog).to_contain_text("The arguments are cut")

    page.route("**/arguments", lambda _: None)
    with page.expect_request("**/arguments"):
        press(dialog, SHOW_ALL)
    with page.expect_event("requestfailed"):
        press(dialog, "Close")
    expect(panel(review(page, "bob"), "Arguments")).to_contain_text("bob's")
    expect(dialog).not_to_contain_text(re.compile("ada's|cut|does not answer"))


def test_no_click_approves_a_call_that_was_not_shown(callers: Callers, page: Page) -> None:
    for user in ["ada", "bob", "eve"]:
        callers.start(user)
    sign_in(page, callers.proxy)
    expect(rows(page)).to_have_count(3)
    expect(button(page, "Approve")).to_have_count(0)

    dialog = review(page, "ada")
    callers.deny("ada")
    expect(dialog).to_contain_text("no longer waiting")
    expect(button(dialog, "Approve")).to_have_count(0)
    press(dialog, "Close")

    button(review(page, "bob"), "Approve").dblclick()
    expect(rows(page)).to_have_count(1)
    expect(dialog).to_be_hidden()
    assert list(callers.waiting()) == ["eve"]

    # The second half of a double click on Review may land where Approve has just appeared.
    expect(button(review(page, "eve"), "Approve")).to_be_enabled()
    button(dialog, "Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(dialog, "Deny")
    expect(toast(page)).to_have_text("Denied the call to demo__echo.")


def test_a_decision_that_comes_too_late_is_explained(callers: Callers, page: Page) -> None:
    callers.start("ada")
    # The page goes on seeing this list, as it would between two polls.
    stale = callers.proxy.admin("GET", "/confirmations")
    page.route("**/api/v1/confirmations", lambda route: route.fulfill(json=stale))
    sign_in(page, callers.proxy)
    dialog = review(page, "ada")
    callers.deny("ada")
    press(dialog, "Approve")
    expect(verdict(page)).to_have_text("Your decision on demo__echo had no effect, as the call had stopped waiting.")


def test_all_is_not_well_while_waiting_calls_cannot_be_listed(callers: Callers, page: Page) -> None:
    page.route("**/api/v1/confirmations", lambda route: route.fulfill(status=503, json={"error": "no answer"}))
    sign_in(page, callers.proxy)
    expect(headline(page)).to_contain_text("the list of waiting calls")
    expect(page.locator("#problems")).to_contain_text("no answer")


def test_a_tab_in_the_background_counts_waiting_calls_in_its_title(callers: Callers, page: Page) -> None:
    sign_in(page, callers.proxy)
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    callers.start("ada")
    expect(page).to_have_title("(1 waiting) mcp-sidecar")


def test_an_edit_keeps_confirmation_and_overrides(rig: Rig, page: Page) -> None:
    overrides = {"echo": {"description": "Says it back.", "annotations": {"readOnlyHint": False}}}
    keys = CONFIRMED | {"confirmTimeout": "2m", "overrideTools": overrides}
    proxy = rig.proxy({"mcpServers": {}} | MAY_RUN_COMMANDS)
    proxy.admin("POST", "/servers", {"name": "demo", "command": str(BINARY), "args": ["demo-server"]} | keys)
    sign_in(page, proxy)
    press(unfold(page, "demo"), "Edit demo")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert json.loads(page.get_by_label("Other keys").input_value()) == keys
    page.get_by_label("Display name").fill("Demo")
    assert save_edit(page) == {"displayName": "Demo"}
    assert proxy.admin("GET", "/servers/demo")["settings"] == keys | {"displayName": "Demo"}
