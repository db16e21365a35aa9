"""The status page's tools and calls: finding them, trying a tool, and explaining a call."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import Page, expect

import scripted_server
from rig import DEMO, Rig
from status_page import (
    MARKUP,
    column,
    open_tab,
    panel,
    press,
    server,
    sign_in,
    unfold,
    verdict,
    watched_page,  # noqa: F401
)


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
