"""The status page's tools and calls: finding them, trying a tool, and explaining a call."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any

import pytest
from playwright.sync_api import Locator, Page, expect

from page.status_page import (
    MARKUP,
    button,
    column,
    open_tab,
    panel,
    press,
    press_and_hold,
    server,
    sign_in,
    toast,
    unfold,
    verdict,
    watched_page,  # noqa: F401
)
from rig import DEMO, MODERN, Proxy, Rig, until
from servers import scripted_server
from servers.raw_server import RawServer, definition, raw_server  # noqa: F401


def test_a_thousand_tools_are_searched_and_only_those_shown_are_fetched(rig: Rig, page: Page) -> None:
    tools = {f"tool{number:04}": "Does a thing. " * 50 for number in range(999)} | {"zebra": "Finds the Needle."}
    proxy = rig.proxy({"mcpServers": {"big": scripted_server.entry(rig.folder / "tools.json", tools), "demo": DEMO}})
    paths: list[str] = []
    page.on("request", lambda request: paths.append(request.url.partition("/api/v1/")[2]))
    sign_in(page, proxy)
    assert set(paths) == {"", "status", "servers", "confirmations"}

    with page.expect_response("**/api/v1/tools?*") as fetched:
        open_tab(page, "Tools")
    assert len(fetched.value.json()) == 50
    expect(page.get_by_text("1\N{EN DASH}50 of 1,005")).to_be_visible()
    press(page, "Next page")
    expect(column(page, "Tool").first).to_have_text("big__tool0050")
    page.get_by_label("Search tools").fill("needle finds")
    expect(column(page, "Tool")).to_have_text(["big__zebra"])

    open_tab(page, "Servers")
    page.get_by_label("Search servers").fill("demo")
    expect(server(page, "big")).to_have_count(0)
    unfold(page, "demo")
    press(page, "Tools of demo")
    expect(column(page, "Server")).to_have_text(["demo"] * 5)


def test_a_failed_call_is_found_and_explained(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO | {"callTimeout": "1s"}}})
    proxy.call("demo__now", headers={"X-Mcp-User": "ada"})
    proxy.admin("POST", "/servers/demo/pause")
    proxy.call("demo__echo", {"text": "private"}, headers={"X-Mcp-User": "bob"})
    [failed] = proxy.admin("GET", "/calls?outcome=failed")
    sign_in(page, proxy)
    open_tab(page, "Calls")
    expect(column(page, "Outcome")).to_have_text(["Not sent", "OK"])

    page.get_by_label("Outcome").select_option("Any failure")
    expect(column(page, "User")).to_have_text(["bob"])
    expect(column(page, "Tool")).to_contain_text(failed["error"])
    bar = column(page, "Where the time went").get_by_role("img")
    expect(bar).to_have_accessible_name(re.compile("hooks .*queue .*connect .*server "))
    share = bar.locator(".phase-queue").get_attribute("width") or ""
    assert float(share.removesuffix("%")) == pytest.approx(100 * failed["queueMs"] / failed["durationMs"])

    press(page, "Details of the call to demo__echo")
    dialog = page.get_by_role("dialog")
    for text in [failed["id"], failed["error"], "safe to repeat", "sidecar.captureCalls"]:
        expect(dialog).to_contain_text(text)
    press(dialog, "Close")

    page.get_by_label("Outcome").select_option("All outcomes")
    page.get_by_label("Search calls").fill("ada")
    expect(column(page, "User")).to_have_text(["ada"])


def test_a_call_in_flight_is_followed_to_its_end(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    for _ in range(50):
        proxy.call("demo__now")
    proxy.admin("POST", "/servers/demo/pause")
    with ThreadPoolExecutor() as threads:
        threads.submit(proxy.call, "demo__echo", {"text": "hello"})
        sign_in(page, proxy)
        open_tab(page, "Calls")
        press(page, "Show older calls")
        expect(column(page, "Outcome")).to_have_text(["In flight", *["OK"] * 50])
        press(page, "Details of the call to demo__echo")
        expect(page.get_by_role("dialog")).to_contain_text("It has not ended yet.")
        proxy.admin("POST", "/servers/demo/resume")
    expect(page.get_by_role("dialog")).to_contain_text("The tool answered.")


def test_a_tool_is_tried_and_its_call_is_captured(rig: Rig, page: Page) -> None:
    sign_in(page, rig.proxy({"mcpServers": {"demo": DEMO}, "sidecar": {"captureCalls": True}}))
    open_tab(page, "Tools")
    press(page, "Try demo__echo")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("side effects")
    arguments = dialog.get_by_label("Arguments")
    assert json.loads(arguments.input_value()) == {"text": ""}
    arguments.fill("[")
    press(dialog, "Call")
    expect(verdict(page)).to_contain_text("expected a JSON object")

    arguments.fill(json.dumps({"text": MARKUP}))
    dialog.get_by_label("User").fill("ada")
    press(dialog, "Call")
    expect(panel(dialog, "Result")).to_contain_text(MARKUP)
    press(dialog, "Close")

    open_tab(page, "Calls")
    expect(column(page, "User")).to_have_text(["ada"])
    press(page, "Details of the call to demo__echo")
    for title in ["Arguments", "Result"]:
        expect(panel(dialog, title)).to_contain_text(MARKUP)


def details(page: Page, user: str) -> Locator:
    """Closes any dialog, and opens that of the user's newest call."""
    page.keyboard.press("Escape")
    row = page.get_by_role("row").filter(has=page.get_by_role("cell", name=user, exact=True))
    row.first.get_by_role("button").click()
    return page.get_by_role("dialog")


@contextmanager
def leaving(proxy: Proxy, tool: str, user: str, arguments: Any = None) -> Iterator[None]:
    """Makes a call, and hangs up on it at the end of the block."""
    terms = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": tool, "arguments": arguments or {}, "_meta": terms}
    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": tool, "X-Mcp-User": user}
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    with closing(HTTPConnection("127.0.0.1", proxy.port)) as connection:
        connection.request("POST", "/mcp", message, headers | {"Content-Type": "application/json"})
        yield
    until(lambda: proxy.admin("GET", f"/calls?user={user}")[0]["outcome"], "the call to end")


def test_try_changes_no_value_and_places_a_mistake(rig: Rig, raw: RawServer, page: Page) -> None:
    raw.tools = ['{"name": "act", "inputSchema": {"type": "object", "maximum": 9007199254740993, "2": 1.10, "1": []}}']
    raw.result = '{"content": [], "structuredContent": {"id": 1234567890123456789, "id": 1e2, "s": "a\\",{ ["}}'
    sign_in(page, rig.proxy({"mcpServers": {"raw": raw.entry}}))
    open_tab(page, "Tools")
    press(page, "Try raw__act")
    dialog = page.get_by_role("dialog")
    schema = '{\n  "type": "object",\n  "maximum": 9007199254740993,\n  "2": 1.10,\n  "1": []\n}'
    assert panel(dialog, "Input schema").text_content() == schema

    for text, mistake in [
        ('\n{"id": 1,\n  oops}', "a key in double quotes at line 3, column 3"),
        ('{"id": 01}', "a comma or } at line 1, column 9"),
        ('{"path": "C:\\dir"}', "a valid escape at line 1, column 13"),
        ('{"id": [1,]}', "a value at line 1, column 11"),
        ('{}, "user": "eve"', "nothing more at line 1, column 3"),
    ]:
        dialog.get_by_label("Arguments").fill(text)
        expect(verdict(page)).to_be_empty()
        press(dialog, "Call")
        expect(verdict(page)).to_have_text(f"Arguments: expected {mistake}")

    dialog.get_by_label("Arguments").fill('{"id":1234567890123456789}')
    press(dialog, "Call")
    expect(panel(dialog, "Result")).to_contain_text('"id": 1234567890123456789, "id": 1e2, "s": "a\\",{ ["')
    assert ['{"id":1234567890123456789}' in text for _, _, text in raw.calls] == [True]
    press(dialog, "Close")

    open_tab(page, "Calls")
    expect(column(page, "Tool").locator(".tag")).to_have_text(["tried"])
    expect(details(page, "default")).to_contain_text("with Try")


def test_a_try_that_loses_its_connection_may_have_run(rig: Rig, raw: RawServer, page: Page) -> None:
    raw.tools.append(definition("other"))
    proxy = rig.proxy({"mcpServers": {"raw": raw.entry}})
    sign_in(page, proxy)
    open_tab(page, "Tools")
    dialog = page.get_by_role("dialog")

    # A loss that comes late names its tool, and stays out of the next one's dialog.
    press(page, "Try raw__other")
    held = press_and_hold(page, dialog, "Call", "**/api/v1/calls")
    press(dialog, "Close")
    press(page, "Try raw__act")
    held.abort()
    expect(toast(page)).to_contain_text(re.compile("Try raw__other: .*may have run"))
    expect(verdict(page)).to_be_empty()

    # A gateway's own error is no proof that nothing ran.
    press_and_hold(page, dialog, "Call", "**/api/v1/calls").fulfill(status=503, body="upstream reset")
    expect(verdict(page)).to_contain_text("may have run")

    dialog.get_by_label("Arguments").fill('{"hold": true}')
    press(dialog, "Call")
    expect(verdict(page)).to_have_text("Calling…")
    until(lambda: page.title() and raw.calls, "the call to arrive")
    proxy.process.kill()
    expect(verdict(page)).to_contain_text("may have run")


def test_what_is_said_of_a_call_is_what_became_of_it(rig: Rig, raw: RawServer, page: Page) -> None:
    hooks = [{"url": f"{raw.origin}/{on}", "on": on, "tools": ["raw__*"]} for on in ["call", "result"]]
    servers = {name: raw.entry for name in ["raw", "busy", "paused"]}
    servers["asking"] = raw.entry | {"confirmTools": ["act"], "confirmBy": "operator"}
    servers["long"] = raw.entry | {"detachAfter": "100ms"}
    proxy = rig.proxy({"mcpServers": servers, "sidecar": {"hooks": hooks}})

    def call(user: str, tool: str, meta: Any = None, **arguments: Any) -> None:
        proxy.call(tool, arguments, meta, {"X-Mcp-User": user})

    call("denied", "raw__act", deny="/call")
    call("withheld", "raw__act", deny="/result")
    call("erring", "raw__act", error=-32041)
    call("lost", "raw__act", status=502)
    call("refused", "busy__act", status=429)
    call("astray", "raw__nothing")
    for _ in range(2):
        call("keyed", "raw__act", {"mcp-sidecar/idempotencyKey": "once"})
        call("again", "raw__act", {"mcp-sidecar/idempotencyKey": "held"}, deny="/result")
        call("patient", "long__act", hold=True)
    with leaving(proxy, "asking__act", "unconfirmed"):
        until(lambda: proxy.admin("GET", "/confirmations"), "the call to wait")
    proxy.admin("POST", "/servers/paused/pause")
    with leaving(proxy, "paused__act", "queued"):
        until(lambda: proxy.admin("GET", "/servers/paused")["queued"], "the call to wait")

    sign_in(page, proxy)
    open_tab(page, "Calls")
    repeated = "It repeated an earlier call, and ran nothing itself."
    for user, outcome, sentence in [
        ("denied", "Not sent", "It was denied, so it was not sent and did not run."),
        ("withheld", "Withheld", "It ran, but its result was withheld."),
        ("lost", "Unknown", "It was sent, or may have been, and no usable answer came. It may have run."),
        ("refused", "Turned away", "The server turned it away, so it did not run."),
        ("astray", "RPC error", "The proxy answered it, and sent nothing to a server."),
        ("keyed", "OK", repeated),
        ("again", "Withheld", f"{repeated} That call ran, but its result was withheld."),
        ("unconfirmed", "Cancelled", "Its caller gave up before it was sent, so it did not run."),
        ("queued", "Cancelled", "Its caller gave up before it was sent, so it did not run."),
        ("erring", "RPC error", "The server answered with an error of its own."),
        ("patient", "Ask again", "It has not failed: its caller was told to ask again for the result."),
    ]:
        expect(details(page, user).locator(".outcome")).to_have_text(outcome + sentence)
    expect(page.get_by_role("dialog")).to_contain_text(proxy.admin("GET", "/calls?user=patient")[1]["id"])
    expect(page.get_by_role("dialog").locator(".bad")).to_have_count(0)
    expect(details(page, "erring")).to_contain_text("The server's error -32041")


def test_the_waits_for_a_first_list_and_a_turn_to_start_are_named(rig: Rig, raw: RawServer, page: Page) -> None:
    # This program doesn't start to serve while the gate is there.
    gate = rig.folder / "gate"
    entry = scripted_server.entry(rig.folder / "tools.json", {"act": ""})
    script = 'while [ -e "$0" ]; do sleep 0.05; done; exec "$@"'
    gated = {"command": "sh", "args": ["-c", script, str(gate), entry["command"], *entry["args"]]}
    proxy = rig.proxy({"mcpServers": {"gated": gated}, "sidecar": {"maxStarting": 1}})
    gate.touch()
    raw.may_list.clear()
    proxy.admin("POST", "/servers", {"name": "raw"} | raw.entry)
    with ThreadPoolExecutor() as threads:
        try:
            for user, tool, wait in [
                ("ada", "raw__act", "listMs"),
                ("bob", "gated__act", "connectMs"),
                ("eve", "gated__act", "startQueueMs"),
            ]:
                threads.submit(proxy.call, tool, headers={"X-Mcp-User": user})
                until(partial(has_spent, proxy, user, wait), wait)
        finally:
            gate.unlink()
            raw.may_list.set()

    sign_in(page, proxy)
    open_tab(page, "Calls")
    for user, name, colour in [("ada", "first list", "list"), ("eve", "turn to start", "turn")]:
        bar = details(page, user).get_by_role("img")
        expect(bar).to_have_accessible_name(re.compile(rf"{name} \d"))
        expect(bar.locator(f".phase-{colour}")).not_to_have_attribute("width", "0%")


def has_spent(proxy: Proxy, user: str, wait: str) -> bool:
    return any(call[wait] >= 1 for call in proxy.admin("GET", f"/calls?user={user}"))


def test_a_call_is_found_by_its_failure_or_its_exact_user(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"raw": raw.entry}})
    proxy.call("raw__act", headers={"X-Mcp-User": "u1"})
    failure = proxy.call("raw__act", {"status": 502}, headers={"X-Mcp-User": "u17"})["result"]["content"][0]["text"]
    sign_in(page, proxy)
    for tab in ["Sessions", "Calls"]:
        open_tab(page, tab)
        page.get_by_role("textbox", name="Exact user").fill("u1")
        expect(column(page, "User")).to_have_text(["u1"])
    page.get_by_role("textbox", name="Exact user").clear()

    for text in [failure, failure[failure.rindex("(call") :]]:
        page.get_by_label("Search calls").fill("(call 0123456789abcdef)")
        expect(page.locator("#calls")).to_contain_text("Look for 0123456789abcdef in its logs, or in the audit log.")
        page.get_by_label("Search calls").fill(text)
        expect(column(page, "User")).to_have_text(["u17"])

    # The row's call is forgotten before its details are asked for.
    held = press_and_hold(page, page, "Details of the call to raw__act", "**/api/v1/calls/*")
    held.continue_(url=f"{proxy.ops}/api/v1/calls/0123456789abcdef")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("has been forgotten.*audit log"))


def test_rows_stay_under_the_pointer(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    proxy.call("demo__now")
    sign_in(page, proxy)
    open_tab(page, "Calls")
    aim = button(page, "Details of the call to demo__now")
    aim.hover()
    place = aim.bounding_box()

    # One would add a row above it, and the other a notice above the whole table.
    proxy.call("demo__echo", {"text": "new"})
    proxy.config.write_text("{")
    expect(page.locator("#problems")).to_contain_text("rejected")
    expect(page.get_by_text("The list has changed")).to_be_visible()
    assert aim.bounding_box() == pytest.approx(place, abs=1)

    page.mouse.move(0, 0)
    expect(column(page, "Tool")).to_have_text(["demo__echo", "demo__now"])
    expect(page.get_by_text("The list has changed")).to_be_hidden()
