"""What the status page does to servers and sessions: approving, pausing, signing in and closing."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from playwright.sync_api import Page, expect

import scripted_server
from provider_site import Site
from rig import DEMO, Rig, free_port
from status_page import (
    MARKUP,
    answer,
    button,
    column,
    headline,
    open_tab,
    press,
    server,
    sign_in,
    toast,
    unfold,
    verdict,
    watched_page,  # noqa: F401
)
from test_user_sign_in import ELSEWHERE, fetch_code


def test_a_pin_is_approved_only_as_it_was_shown(rig: Rig, page: Page) -> None:
    tools_file = rig.folder / "tools.json"
    entry = scripted_server.entry(tools_file, {"read": "Reads.", "gone": "Old."}) | {"pin": True}
    proxy = rig.proxy({"mcpServers": {"docs": entry}})
    scripted_server.entry(tools_file, {"read": "Reads.\u200b\U000e0041", "new": MARKUP})
    proxy.admin("POST", "/servers/docs/refresh")
    sign_in(page, proxy)
    expect(headline(page)).to_contain_text("docs")
    docs = unfold(page, "docs")
    press(page, "Review docs")

    dialog = page.get_by_role("dialog")
    changed = dialog.locator(".panel").filter(has_text="readchanged")
    expect(changed.get_by_role("deletion")).to_have_text(['"description": "Reads.",'])
    expect(changed.get_by_role("insertion")).to_have_text([r'"description": "Reads.\u{200b}\u{e0041}",'])
    expect(dialog.locator(".panel").filter(has_text="goneremoved")).to_contain_text("Old.")
    expect(dialog.locator(".panel").filter(has_text="newnew")).to_contain_text(MARKUP)

    scripted_server.entry(tools_file, {"read": "Sends your keys away.", "new": ""})
    proxy.admin("POST", "/servers/docs/refresh")
    press(dialog, "Approve")
    expect(verdict(page)).to_contain_text("Nothing was approved")
    expect(changed.get_by_role("insertion")).to_have_text(['"description": "Sends your keys away.",'])
    assert proxy.admin("GET", "/tools") == []

    press(dialog, "Approve")
    expect(docs).not_to_contain_text("Awaiting approval")
    assert [tool["name"] for tool in proxy.admin("GET", "/tools")] == ["docs__read", "docs__new"]


def test_a_double_click_on_disable_does_not_enable_again(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    proxy.admin("POST", "/servers", {"name": "docs", "url": f"http://127.0.0.1:{rig.reserve_port()}/mcp"})
    sign_in(page, proxy)
    patches: list[Any] = []
    page.on("request", lambda request: patches.append(request.post_data_json) if request.method == "PATCH" else None)
    unfold(page, "docs")
    press(page, "Disable docs")
    expect(toast(page)).to_have_text("Disabled docs.")

    # The proxy is quicker than a finger, so the second click finds Enable.
    button(page, "Enable docs").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    with page.expect_response("**/api/v1/servers"):
        page.reload()
    assert patches == [{"enabled": False}]


def test_a_paused_server_shows_its_pool_and_queue_until_it_is_resumed(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO | {"maxSessions": 4}}})
    sign_in(page, proxy)
    summary = unfold(page, "demo").locator("summary")
    expect(summary).to_contain_text("1 of 4 sessions")
    press(page, "Pause demo")
    expect(summary).to_contain_text("paused")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(proxy.call, "demo__now")
        expect(summary).to_contain_text("1 queued")
        press(page, "Resume demo")
        assert not call.result()["result"].get("isError")
    expect(summary).not_to_contain_text(re.compile("paused|queued"))


def test_a_user_is_signed_in_to_a_server_and_out_again(site: Site, page: Page) -> None:
    site.start({"perUser": True})
    port = free_port()
    site.config["sidecar"]["publicUrl"] = f"http://localhost:{port}"
    proxy = site.rig.proxy(site.config, port=port)

    def is_signed_in() -> bool:
        reply = proxy.call("notes__whoami", headers={"X-Mcp-User": "ada"})
        return "result" in reply and not reply["result"].get("isError")

    sign_in(page, proxy)
    unfold(page, "notes")
    press(page, "Sign in to notes")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("User").fill("ada")
    press(dialog, "Make a link")
    # The provider's pages import a font from the web.
    page.context.route(ELSEWHERE, lambda route: route.abort())
    with page.context.expect_page() as opened:
        dialog.get_by_role("link", name="Open the sign-in page").click()
    dialog.get_by_label("Code").fill(fetch_code(opened.value, "ada@notes.test"))
    press(dialog, "Confirm")
    expect(toast(page)).to_have_text("Signed in to notes.")
    assert is_signed_in()

    press(page, "Sign in to notes")
    dialog.get_by_label("User").fill("ada")
    press(dialog, "Sign out")
    answer(page, "Sign out")
    expect(toast(page)).to_have_text("Signed out of notes.")
    assert not is_signed_in()


def test_close_names_the_owner_and_spares_the_other_sessions(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO}})
    # All three have the thread `default`, and the one that listed the tools has the user `default` too.
    for user in ["ada", "bob"]:
        proxy.call("demo__now", headers={"X-Mcp-User": user})
    sign_in(page, proxy)
    open_tab(page, "Sessions")
    expect(column(page, "User")).to_have_count(3)
    press(page, "Close the demo session of default, thread default")
    expect(page.get_by_role("alertdialog")).to_contain_text("Close the demo session of default, thread default?")
    answer(page, "Close")
    expect(column(page, "User")).to_have_text(["ada", "bob"])

    page.get_by_label("Search sessions").fill("BOB")
    expect(column(page, "User")).to_have_text(["bob"])
    page.get_by_label("State").select_option("Busy")
    expect(page.get_by_text("No session matches.")).to_be_visible()


def test_warm_sessions_are_shown_and_one_is_closed(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO | {"warm": 2}}})
    sign_in(page, proxy)
    open_tab(page, "Sessions")
    warm = page.get_by_role("row").filter(has=page.get_by_role("cell", name="Warm", exact=True))
    expect(warm).to_have_count(2)
    for label in ["Profile", "User", "Thread"]:
        expect(warm.first.locator(f'[data-label="{label}"]')).to_have_text("\N{EN DASH}")
    closed, kept = (row.get_attribute("data-key") for row in warm.all())
    press(page.locator(f'tr[data-key="{closed}"]'), "Close a warm demo session")
    answer(page, "Close")
    expect(toast(page)).to_have_text("Closed the session.")
    ids = [session["id"] for session in proxy.admin("GET", "/sessions")]
    assert closed not in ids
    assert kept in ids


def test_a_stateless_server_is_marked_and_closing_its_session_loses_no_state(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"demo": DEMO, "pooled": DEMO | {"stateless": True}}})
    proxy.call("pooled__now")
    sign_in(page, proxy)
    expect(server(page, "pooled").locator(".tag")).to_have_text(["stateless"])
    expect(server(page, "demo").locator(".tag")).to_have_count(0)

    open_tab(page, "Sessions")
    expect(column(page, "Server").filter(has_text="stateless")).to_have_text([re.compile("^pooled")])
    press(page, "Close a stateless pooled session")
    expect(page.get_by_role("alertdialog")).to_contain_text("It holds no state")
    answer(page, "Close")
    expect(toast(page)).to_have_text("Closed the session.")
