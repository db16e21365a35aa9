"""The status page as a whole: getting in, its headline, untrusted text and the keyboard."""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from playwright.sync_api import Locator, Page, expect

from page.status_page import (
    MARKUP,
    button,
    column,
    headline,
    open_tab,
    panel,
    press,
    server,
    sign_in,
    toast,
    total,
    unfold,
    watched_page,  # noqa: F401
)
from rig import ADMIN_TOKEN, DEMO, Rig, free_port, serving, until
from servers import scripted_server


def tab_to(page: Page, target: Locator) -> None:
    for _ in range(20):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def test_it_explains_that_the_api_is_off(rig: Rig, page: Page) -> None:
    page.goto(rig.proxy({"mcpServers": {}}, env={"MCP_SIDECAR_ADMIN_TOKEN": ""}).ops)
    expect(page.get_by_role("heading", name="The admin API is off")).to_be_visible()
    expect(page.get_by_text("mcp-sidecar serve --open")).to_be_visible()
    expect(page.get_by_label("Admin token")).to_be_hidden()
    expect(page.locator("#readiness")).to_have_text("Ready")


def test_the_token_is_checked_and_kept_until_sign_out(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    page.goto(proxy.ops)
    page.get_by_label("Admin token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin token.")

    page.get_by_label("Admin token").fill(ADMIN_TOKEN)
    press(page, "Sign in")
    expect(server(page, "demo")).to_be_visible()
    page.reload()
    expect(server(page, "demo")).to_be_visible()
    press(page, "Sign out")
    expect(server(page, "demo")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Admin token")).to_be_focused()


def test_a_token_in_the_address_signs_in_and_leaves_the_history(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    page.goto(f"{proxy.ops}/#token={ADMIN_TOKEN}")
    expect(server(page, "demo")).to_be_visible()
    page.reload()
    expect(server(page, "demo")).to_be_visible()

    # In a tab that has the page already, the link changes only the fragment.
    press(page, "Sign out")
    page.goto(f"{proxy.ops}/#token={ADMIN_TOKEN}")
    expect(server(page, "demo")).to_be_visible()
    assert page.url == f"{proxy.ops}/"
    history = page.context.new_cdp_session(page).send("Page.getNavigationHistory")
    assert [entry["url"] for entry in history["entries"] if ADMIN_TOKEN in entry["url"]] == []


def test_it_shows_what_servers_say_as_text(rig: Rig, page: Page) -> None:
    tools = {"shown": MARKUP, "denied": "", MARKUP: ""}
    odd = scripted_server.entry(rig.folder / "tools.json", tools, MARKUP) | {"denyTools": ["denied"]}
    broken = {"command": sys.executable, "args": ["-c", "raise SystemExit('no ' + 'database')"]}
    proxy = rig.proxy({"mcpServers": {"odd": odd | {"displayName": MARKUP}, "broken": broken}})
    proxy.call("odd__shown", headers={"X-Mcp-User": MARKUP})
    sign_in(page, proxy)

    shown = unfold(page, "odd")
    expect(shown.locator("summary strong")).to_have_text(MARKUP)
    expect(shown.locator("summary")).to_contain_text(re.compile("legacy.*1 tool.*2 sessions.*Connected"))
    expect(panel(shown, "Left out")).to_contain_text(f"deniedit matches denyTools{MARKUP}")
    expect(panel(shown, "Stderr")).to_contain_text(MARKUP)
    # The file's servers are read-only.
    expect(shown.get_by_role("button")).to_have_text(["Refresh", "Pause", "Tools", "Calls", "Sessions"])

    down = unfold(page, "broken")
    expect(down.locator("summary")).to_contain_text(re.compile("Down.*exit status: 1"))
    expect(panel(down, "Stderr")).to_contain_text("no database")
    press(page, "Refresh broken")
    expect(toast(page)).to_contain_text(re.compile("broken: .*exit status: 1"))

    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for tab in ["Tools", "Calls", "Sessions"]:
        open_tab(page, tab)
        expect(page.locator("td:visible").filter(has_text=MARKUP).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    expect(page.locator("img, b")).to_have_count(0)


def test_memory_is_shown_in_all_for_each_server_and_for_each_session(rig: Rig, page: Page) -> None:
    servers = {"demo": DEMO, "off": DEMO | {"enabled": False}}
    sign_in(page, rig.proxy({"mcpServers": servers, "sidecar": {"maxMemoryBytes": 64 * 2**30}}))
    amount = r"[\d.]+ [MG]iB"
    expect(total(page, "Memory").locator("dd")).to_have_text([re.compile(amount), "of 64.0 GiB allowed"])
    expect(headline(page)).to_contain_text("all is well")
    expect(server(page, "demo").locator(".figures")).to_contain_text(re.compile(amount))
    expect(server(page, "off").locator(".figures")).not_to_contain_text("iB")
    open_tab(page, "Sessions")
    expect(column(page, "Memory")).to_have_text([re.compile(amount)])


def test_all_is_not_well_while_memory_is_short(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}, "sidecar": {"maxMemoryBytes": 2**20}})
    sign_in(page, proxy)
    expect(headline(page)).to_contain_text("memory")
    proxy.config.write_text(json.dumps({"mcpServers": {}}))
    expect(headline(page)).to_contain_text("all is well")


def test_all_is_not_well_while_the_workspace_volume_is_full(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}, "sidecar": {"workspaces": {"root": str(rig.folder)}}})
    status = proxy.admin("GET", "/status")
    assert 0 < status["workspaceUsedRatio"] <= 1 and status["workspaceFreeBytes"] > 0
    status |= {"workspaceUsedRatio": 0.95, "workspaceFreeBytes": 50 * 2**20}
    page.route("**/api/v1/status", lambda route: route.fulfill(json=status))
    sign_in(page, proxy)
    expect(headline(page)).to_contain_text("the workspace volume")
    expect(page.get_by_role("alert")).to_contain_text("95% of its bytes or inodes are in use, with 50 MiB free")
    expect(page.get_by_role("alert")).to_contain_text("?workspaces=true")

    status["workspaceUsedRatio"] = 0.949
    expect(headline(page)).to_contain_text("all is well")
    expect(page.locator("#problems")).to_be_empty()


def test_a_rejected_config_is_shown_line_by_line_until_it_is_mended(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    sign_in(page, proxy)
    expect(headline(page)).to_contain_text("all is well")

    proxy.config.write_text(
        json.dumps({"mcpServers": {}, "sidecar": {"maxSessions": "x", "queueTimeout": "y"}}, indent=2)
    )
    press(page, "Reload config")
    expect(headline(page)).to_contain_text("the config file")
    error = proxy.admin("GET", "/status")["configError"]
    assert "\n" in error
    assert error in page.get_by_role("alert").inner_text()

    proxy.config.write_text(json.dumps({"mcpServers": {"demo": DEMO}}))
    expect(headline(page)).to_contain_text("all is well")
    expect(page.locator("body")).not_to_contain_text("maxSessions")
    press(page, "Reload config")
    expect(toast(page)).to_have_text("Reloaded the config.")


def test_all_is_not_well_while_the_store_is_unusable(rig: Rig, page: Page) -> None:
    not_a_folder = rig.folder / "file"
    not_a_folder.write_text("")
    sign_in(page, rig.proxy({"mcpServers": {}}, env={"MCP_SIDECAR_STATE_DIR": str(not_a_folder)}))
    expect(headline(page)).to_contain_text("the state store")
    expect(page.get_by_role("alert")).to_contain_text("The state store can't be used.")


def test_all_is_not_well_while_a_server_refuses_every_call(rig: Rig, page: Page) -> None:
    refusing = threading.Event()

    class Remote(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            results = {
                "initialize": scripted_server.result("initialize", {}),
                "tools/list": {"tools": [{"name": "read", "inputSchema": {"type": "object"}}]},
                "tools/call": {"content": []},
            }
            if request["method"] == "tools/call" and refusing.is_set():
                self.send_response(401)
            elif request["method"] in results:
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                reply = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
                self.wfile.write(json.dumps(reply).encode())
                return
            else:
                self.send_response(400 if "id" in request else 202)
            self.end_headers()

    with serving(Remote) as origin:
        proxy = rig.proxy({"mcpServers": {"wiki": {"url": f"{origin}/mcp", "headers": {"X-Api-Key": "revoked"}}}})
        sign_in(page, proxy)
        expect(headline(page)).to_contain_text("all is well")
        refusing.set()
        for _ in range(3):
            proxy.call("wiki__read")
        expect(headline(page)).to_contain_text("wiki")
        expect(server(page, "wiki").locator("summary")).to_contain_text("Needs sign-in")

        refusing.clear()
        until(lambda: not proxy.call("wiki__read")["result"].get("isError"), "a call to succeed")
        expect(headline(page)).to_contain_text("all is well")


def test_all_is_not_well_once_the_proxy_stops(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    sign_in(page, proxy)
    proxy.process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("The proxy does not answer")
    expect(headline(page)).to_contain_text("not known")
    expect(server(page, "demo")).to_be_visible()


def test_the_keyboard_is_enough_and_polls_leave_it_alone(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    proxy.call("demo__now", headers={"X-Mcp-Thread": "b&c"})
    page.goto(proxy.ops)
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type(f"{ADMIN_TOKEN}\n")
    expect(page.get_by_role("heading", name="Servers")).to_be_focused()

    tab_to(page, button(page, "Add server"))
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Add server")).to_be_focused()
    tab_to(page, server(page, "demo").locator("summary"))
    page.keyboard.press("Enter")
    expect(button(page, "Refresh demo")).to_be_visible()
    tab_to(page, button(page, "Sessions of demo"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Sessions")).to_be_focused()
    close = button(page, "Close the demo session of default, thread b&c")
    expect(close).to_be_visible()
    tab_to(page, close)

    # A poll puts a new row above the one that has the focus.
    proxy.call("demo__now", headers={"X-Mcp-Thread": "a"})
    expect(page.get_by_role("cell", name="a", exact=True)).to_be_visible()
    expect(close).to_be_focused()

    page.keyboard.press("Enter")
    tab_to(page, button(page.get_by_role("alertdialog"), "Close"))
    page.keyboard.press("Enter")
    expect(close).to_have_count(0)
    expect(page.get_by_role("heading", name="Sessions")).to_be_focused()
    assert [session["thread"] for session in proxy.admin("GET", "/sessions")] == ["a", "default"]


def test_all_is_not_well_while_the_config_has_warnings(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    proxy.admin("POST", "/servers", {"name": "demo", "url": f"http://127.0.0.1:{free_port()}/mcp"})
    proxy.config.write_text(json.dumps({"mcpServers": {"demo": DEMO}, "maxSessions": 5}))
    proxy.admin("POST", "/reload")
    sign_in(page, proxy)
    expect(headline(page)).to_contain_text("the config file")
    for text in ["`maxSessions` is ignored", '"demo" hides']:
        expect(page.get_by_role("alert")).to_contain_text(text)


def test_long_names_have_room_on_a_phone(rig: Rig, page: Page) -> None:
    name = "customer-support-knowledge-base-for-europe-and-asia"
    user = "margaret.hamilton@flight-software.engineering.example.com"
    proxy = rig.proxy({"mcpServers": {name: DEMO}})
    proxy.call(f"{name}__now", headers={"X-Mcp-User": user})
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, proxy)
    for tab, texts in {"Servers": [name], "Tools": [name], "Calls": [name, user], "Sessions": [name, user]}.items():
        open_tab(page, tab)
        for text in texts:
            box = page.locator(":is(td, .who):visible").filter(has_text=text).first.bounding_box()
            assert box and box["width"] > 250, (tab, text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
