"""The status page that is built into the binary, driven in headless Chromium."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import pytest
from playwright.sync_api import Browser, Locator, Page, expect

import scripted_server
from rig import ADMIN_TOKEN, DEMO, Proxy, Rig

MAY_RUN_COMMANDS = {"sidecar": {"adminMayRunCommands": True}}
MARKUP = "<img src=x onerror=console.error(1)><b>bold</b>"
# Chromium logs each refusal by the API, which the page handles, and each request to a proxy that has stopped.
HANDLED = re.compile(r"Failed to load resource: (the server responded with a status of (4\d\d|503)|net::ERR_)")


@pytest.fixture
def page(browser: Browser, rig: Rig) -> Iterator[Page]:
    """Fails any test in which the page throws, logs, breaks its security policy or asks another origin."""
    page = browser.new_page()
    requests: list[str] = []
    complaints: list[str] = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda message: complaints.append(message.text))
    yield page
    origin = page.url
    page.close()
    assert [text for text in complaints if not HANDLED.match(text)] == []
    assert [url for url in requests if not url.startswith(origin)] == []


def sign_in(page: Page, proxy: Proxy) -> None:
    page.goto(proxy.ops)
    page.get_by_label("Admin token").fill(ADMIN_TOKEN)
    press(page, "Sign in")
    expect(page.get_by_role("heading", name="Servers")).to_be_focused()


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


def tab_to(page: Page, target: Locator) -> None:
    for _ in range(20):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def test_it_explains_that_the_api_is_off(rig: Rig, page: Page) -> None:
    page.goto(rig.proxy({"mcpServers": {}}, env={"MCP_SIDECAR_ADMIN_TOKEN": ""}).ops)
    expect(page.get_by_role("heading", name="The admin API is off")).to_be_visible()
    expect(page.get_by_label("Admin token")).to_be_hidden()
    expect(page.locator("#readiness")).to_have_text("Ready")


def test_the_token_is_checked_and_kept_until_sign_out(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    page.goto(proxy.ops)
    page.get_by_label("Admin token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin token.")

    sign_in(page, proxy)
    page.reload()
    expect(server(page, "demo")).to_be_visible()
    press(page, "Sign out")
    expect(server(page, "demo")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Admin token")).to_be_focused()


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
    expect(panel(shown, "Tools")).to_have_text(f"odd__shown{MARKUP}")
    expect(panel(shown, "Left out")).to_contain_text(f"deniedit matches denyTools{MARKUP}")
    expect(panel(shown, "Stderr")).to_contain_text(MARKUP)
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    expect(page.locator("img, b")).to_have_count(0)
    # The file's servers are read-only.
    expect(shown.get_by_role("button")).to_have_text(["Refresh"])

    down = unfold(page, "broken")
    expect(down.locator("summary")).to_contain_text(re.compile("Down.*exit status: 1"))
    expect(panel(down, "Stderr")).to_contain_text("no database")
    press(page, "Refresh broken")
    expect(page.locator("#toast")).to_contain_text(re.compile("broken: .*exit status: 1"))

    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_remote_server_is_tested_added_edited_disabled_and_deleted(rig: Rig, page: Page) -> None:
    remote = rig.proxy({"mcpServers": {"demo": DEMO}, "sidecar": {"auth": {"keys": [{"key": "k" * 32}]}}}, name="far")
    proxy = rig.proxy({"mcpServers": {}})
    sign_in(page, proxy)
    verdict = page.get_by_role("dialog").get_by_role("status")

    press(page, "Add server")
    page.get_by_label("Name", exact=True).fill("far/away")
    page.get_by_label("URL").fill("not a URL")
    press(page, "Save")
    expect(verdict).to_contain_text("url")
    page.get_by_label("URL").fill(f"{remote.url}?tenant=secret-tenant")
    press(page, "Test")
    expect(verdict).to_contain_text("401")
    page.get_by_label("Headers").fill(f"Authorization: Bearer {'k' * 32}\nX-Spare: unused")
    press(page, "Test")
    expect(verdict).to_have_text("It works, and offers 5 tools.")
    assert proxy.admin("GET", "/servers") == []
    press(page, "Save")

    added = unfold(page, "far/away")
    press(page, "Edit far/away")
    expect(page.get_by_label("URL")).to_have_value(f"{remote.url}?tenant=***")
    expect(page.get_by_label("Headers")).to_have_value("authorization: ***\nx-spare: ***")
    page.get_by_label("URL").fill(f"{remote.url}/?tenant=***")
    press(page, "Save")
    expect(verdict).to_contain_text("url: to change it, type the secret again")
    page.get_by_label("URL").fill(f"{remote.url}?tenant=***")
    page.get_by_label("Headers").fill("authorization: ***")
    page.get_by_label("Allow tools").fill("*echo, *now")
    assert save_edit(page) == {"headers": {"x-spare": None}, "allowTools": ["*echo", "*now"]}
    # It still connects, so the edit has kept the key.
    press(page, "Refresh far/away")
    expect(page.locator("#toast")).to_have_text("far/away offers 2 tools.")

    press(page, "Disable far/away")
    expect(added.locator("summary")).to_contain_text("Disabled")
    press(page, "Enable far/away")
    expect(button(page, "Disable far/away")).to_be_focused()

    press(page, "Delete far/away")
    answer(page, "Cancel")
    assert [it["enabled"] for it in proxy.admin("GET", "/servers")] == [True]
    press(page, "Delete far/away")
    answer(page, "Delete")
    expect(page.get_by_text("No servers yet")).to_be_visible()
    assert proxy.admin("GET", "/servers") == []


def test_a_pinned_program_is_added_approved_and_edited(rig: Rig, page: Page) -> None:
    tools_file = rig.folder / "tools.json"
    entry = scripted_server.entry(tools_file, {"old": ""}, "--token", "secret-token")
    sign_in(page, rig.proxy({"mcpServers": {}} | MAY_RUN_COMMANDS))

    press(page, "Add server")
    page.get_by_label("Name", exact=True).fill("local")
    page.get_by_label("Local program").check()
    page.get_by_label("Command").fill(entry["command"])
    page.get_by_label("Arguments").fill("\n".join(entry["args"]))
    page.get_by_label("Environment").fill("NOTE=a=1")
    page.get_by_label("Withhold new and changed tools").check()
    page.get_by_label("Other keys").fill('{"prefix": "mine"}')
    press(page, "Save")
    local = unfold(page, "local")
    press(page, "Refresh local")
    expect(page.locator("#toast")).to_have_text("local offers 1 tool.")
    expect(panel(local, "Stderr")).to_contain_text("--token *** a=1")

    scripted_server.entry(tools_file, {"old": "", "new": ""})
    press(page, "Refresh local")
    expect(local).to_contain_text("Awaiting approval: new")
    expect(panel(local, "Tools").locator("code")).to_have_text(["mine__old"])
    press(page, "Approve local")
    answer(page, "Approve")
    expect(panel(local, "Tools").locator("code")).to_have_text(["mine__old", "mine__new"])
    expect(local).not_to_contain_text("Awaiting approval")

    press(page, "Edit local")
    page.get_by_label("Environment").fill("NOTE=b=2")
    page.get_by_label("Other keys").fill("")
    assert save_edit(page) == {"env": {"NOTE": "b=2"}, "prefix": None}


def test_reload_and_a_stopped_proxy_are_reported(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    sign_in(page, proxy)
    proxy.config.write_text("{ broken")
    press(page, "Reload config")
    expect(page.locator("#toast")).to_contain_text("proxy.json:1:")
    press(page, "Dismiss")
    expect(page.locator("#toast")).to_be_empty()

    proxy.config.write_text(json.dumps({"mcpServers": {"demo": DEMO}}))
    press(page, "Reload config")
    expect(page.locator("#toast")).to_have_text("Reloaded the config.")
    expect(server(page, "demo")).to_be_visible()

    proxy.process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("The proxy does not answer")
    expect(server(page, "demo")).to_be_visible()


def test_a_pause_and_warm_sessions_are_shown_and_one_session_is_closed(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO | {"warm": 2}}})
    sign_in(page, proxy)
    summary = server(page, "demo").locator("summary")
    proxy.admin("POST", "/servers/demo/pause")
    expect(summary).to_contain_text("paused")
    proxy.admin("POST", "/servers/demo/resume")
    expect(summary).not_to_contain_text("paused")

    warm = page.get_by_role("row").filter(has=page.get_by_role("cell", name="Warm", exact=True))
    expect(warm).to_have_count(2)
    for label in ["Profile", "User", "Thread"]:
        expect(warm.first.locator(f'[data-label="{label}"]')).to_have_text("\N{EN DASH}")
    closed, kept = (row.get_attribute("data-key") for row in warm.all())
    press(page.locator(f'tr[data-key="{closed}"]'), "Close a warm demo session")
    answer(page, "Close")
    expect(page.locator("#toast")).to_have_text("Closed the session.")
    ids = [session["id"] for session in proxy.admin("GET", "/sessions")]
    assert closed not in ids
    assert kept in ids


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
    close = button(page, "Close the demo session of default, thread b&c")
    tab_to(page, close)

    # A poll puts a new row above the one that has the focus.
    proxy.call("demo__now", headers={"X-Mcp-Thread": "a"})
    expect(page.get_by_role("cell", name="a", exact=True)).to_be_visible()
    expect(close).to_be_focused()
    expect(panel(server(page, "demo"), "Tools")).to_be_visible()

    page.keyboard.press("Enter")
    tab_to(page, button(page.get_by_role("alertdialog"), "Close"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Sessions")).to_be_focused()
    assert [session["thread"] for session in proxy.admin("GET", "/sessions")] == ["a", "default"]
