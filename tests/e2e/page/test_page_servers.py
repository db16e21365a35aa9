"""What the status page does to servers and sessions: approving, pausing, signing in and closing."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from playwright.sync_api import Page, expect

from oauth.provider_site import Site
from oauth.test_user_sign_in import ELSEWHERE, fetch_code
from page.status_page import (
    MARKUP,
    answer,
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
    verdict,
    watched_page,  # noqa: F401
)
from rig import DEMO, Rig, free_port, until
from rig.postgres import running_postgres
from servers import scripted_server
from servers.raw_server import RawServer, definition, raw_server  # noqa: F401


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
    expect(verdict(page)).to_contain_text(re.compile("had no effect.*changed again"))
    expect(changed.get_by_role("insertion")).to_have_text(['"description": "Sends your keys away.",'])
    assert proxy.admin("GET", "/tools") == []

    press(dialog, "Approve")
    expect(docs).not_to_contain_text("Awaiting approval")
    assert [tool["name"] for tool in proxy.admin("GET", "/tools")] == ["docs__read", "docs__new"]


def test_a_double_click_on_disable_does_not_enable_again(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    proxy.admin("POST", "/servers", {"name": "docs", "url": f"http://127.0.0.1:{free_port()}/mcp"})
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


def test_a_diff_shows_every_change_and_a_removal_is_reviewed(rig: Rig, raw: RawServer, page: Page) -> None:
    changes = {
        "number": ('"maximum": 9007199254740992', '"maximum": 9007199254740993'),
        "order": ('"a": 1, "b": 2, "c": 3', '"b": 2, "a": 1, "c": 3'),
        "word": ('"title": "Reads the file."', '"title": "Re\\u0061ds every file."'),
        "spelling": ('"title": "A"', '"title": "\\u0041"'),
    }
    before, after = (
        [f'{{"name": "{name}", "inputSchema": {{"type": "object", {pair[side]}}}}}' for name, pair in changes.items()]
        for side in (0, 1)
    )
    raw.tools = before
    proxy = rig.proxy({"mcpServers": {"raw": raw.entry | {"pin": True}}})
    raw.tools = after
    proxy.admin("POST", "/servers/raw/refresh")
    sign_in(page, proxy)
    unfold(page, "raw")
    press(page, "Review raw")
    dialog = page.get_by_role("dialog")
    diffs = {name: dialog.locator(".panel").filter(has_text=f"{name}changed") for name in changes}
    expect(diffs["number"].locator("strong")).to_have_text(["9007199254740992", "9007199254740993"])
    expect(diffs["order"].locator("del, ins")).to_have_text(['"a": 1,', '"a": 1,'])
    expect(diffs["word"].locator("strong")).to_have_text(["the", "every"])
    expect(diffs["spelling"].locator("strong")).to_have_text(["A", "\\u0041"])
    press(dialog, "Approve")
    expect(toast(page)).to_have_text("Approved 4 changes to raw.")

    raw.tools = after[1:]
    press(page, "Refresh raw")
    expect(server(page, "raw")).to_contain_text("Awaiting approval: 1 removed tool")
    expect(headline(page)).to_contain_text("raw")
    press(page, "Review raw")
    expect(dialog).to_contain_text("numberremoved")
    press(dialog, "Approve")
    expect(toast(page)).to_have_text("Approved 1 change to raw.")
    expect(headline(page)).to_contain_text("all is well")


def test_the_page_is_exact_across_two_replicas(rig: Rig, raw: RawServer, page: Page) -> None:
    config = {"mcpServers": {"raw": raw.entry | {"pin": True}}, "sidecar": {"stateName": "shop"}}
    raw.result = '{"content": [], "structuredContent": {"id": 1234567890123456789, "price": 1.10}}'
    with running_postgres(rig) as database:
        here, there = (rig.proxy(config, {"MCP_SIDECAR_STORE": database.url}, name) for name in "ab")
        # This makes the other replica her home, where her sessions and the records of her calls are.
        failure = there.call("raw__act", {"status": 502}, headers={"X-Mcp-User": "ada"})["result"]["content"][0]["text"]
        sign_in(page, here)
        dialog = page.get_by_role("dialog")

        open_tab(page, "Tools")
        press(page, "Try raw__act")
        dialog.get_by_label("Arguments").fill('{"id":9007199254740993}')
        dialog.get_by_label("User").fill("ada")
        press(dialog, "Call")
        expect(panel(dialog, "Result")).to_contain_text('"id": 1234567890123456789, "price": 1.10')
        assert '{"id":9007199254740993}' in raw.calls[-1][2]
        press(dialog, "Close")

        open_tab(page, "Calls")
        expect(column(page, "Tool").locator(".title")).to_have_text(["raw__acttried", "raw__act"])
        page.get_by_label("Search calls").fill(failure)
        expect(column(page, "Outcome")).to_have_text(["Unknown"])
        press(page, "Details of the call to raw__act")
        expect(dialog).to_contain_text("It may have run.")
        press(dialog, "Close")

        open_tab(page, "Sessions")
        press(page, "Close the raw session of ada, thread default")
        answer(page, "Close")
        expect(toast(page)).to_have_text("Closed the session.")
        assert there.admin("GET", "/sessions?user=ada") == []

        # Another operator approves first, at the other replica.
        raw.tools.append(definition("new"))
        open_tab(page, "Servers")
        press(unfold(page, "raw"), "Refresh raw")
        press(page, "Review raw")
        expect(dialog).to_contain_text("newnew")
        there.admin("POST", "/servers/raw/approve", {})
        press(dialog, "Approve")
        expect(verdict(page)).to_contain_text("already approved")
        expect(button(dialog, "Approve")).to_have_count(0)


def test_a_server_that_nobody_has_reached_is_not_counted_as_up(rig: Rig, page: Page) -> None:
    tools_file = rig.folder / "tools.json"
    per_caller = {"url": f"http://127.0.0.1:{free_port()}" + "/${caller:user}/mcp"}
    config = {"mcpServers": {"saved": scripted_server.entry(tools_file, {"read": ""}), "own": per_caller}}
    first = rig.proxy(config)
    first.process.terminate()
    first.process.wait()
    tools_file.unlink()
    sign_in(page, rig.proxy(config))
    expect(page.locator("summary .pill")).to_have_text(["Not checked"] * 2)
    expect(total(page, "Servers up").locator("dd")).to_have_text(["0", "of 2 enabled"])
    expect(headline(page)).to_contain_text("2 servers not checked")

    press(unfold(page, "own"), "Refresh own")
    expect(toast(page).locator(".warn")).to_contain_text(re.compile("own was not checked: .*only a caller"))


def test_an_error_goes_with_its_cause(rig: Rig, page: Page) -> None:
    tools_file = rig.folder / "tools.json"
    proxy = rig.proxy({"mcpServers": {"docs": scripted_server.entry(tools_file, {"read": ""})}})
    sign_in(page, proxy)
    tools_file.unlink()
    press(unfold(page, "docs"), "Refresh docs")
    expect(toast(page).locator(".bad")).to_contain_text("docs: ")
    scripted_server.entry(tools_file, {"read": ""})
    assert proxy.admin("POST", "/servers/docs/refresh")["ok"]
    expect(toast(page)).to_be_empty()


def test_disabling_or_deleting_a_paused_server_fails_its_waiting_calls(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    for name in ["disable", "delete"]:
        proxy.admin("POST", "/servers", {"name": name, "callTimeout": "1h"} | raw.entry)
    sign_in(page, proxy)
    with ThreadPoolExecutor() as threads:
        for verb, name in [("Disable", "disable"), ("Delete", "delete")]:
            press(unfold(page, name), f"Pause {name}")
            expect(toast(page)).to_contain_text(f"Paused {name}.")
            call = threads.submit(proxy.call, f"{name}__act")
            until(lambda: any(it["queued"] for it in proxy.admin("GET", "/servers")), "the call to wait")
            press(page, f"{verb} {name}")
            if verb == "Delete":
                answer(page, "Delete")
            expect(toast(page)).to_have_text(f"{verb}d {name}.")
            assert call.result()["result"]["_meta"]["mcp-sidecar/error"]["outcome"] == "not_sent"
    assert raw.calls == []


def test_close_says_that_a_session_is_shared_and_follows_its_calls(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {"raw": raw.entry | {"isolation": "shared"}}})
    proxy.call("raw__act", headers={"X-Mcp-User": "ada"})
    sign_in(page, proxy)
    open_tab(page, "Sessions")
    expect(column(page, "User")).to_have_text(["any user"])
    press(page, "Close the shared raw session")
    question = page.get_by_role("alertdialog")
    expect(question).to_contain_text("Several users may be using it. It has no call in flight")

    # The page goes on seeing this list, as it would between two polls.
    stale = proxy.admin("GET", "/sessions")
    page.route("**/api/v1/sessions", lambda route: route.fulfill(json=stale))
    with ThreadPoolExecutor() as threads:
        try:
            call = threads.submit(proxy.call, "raw__act", {"hold": True}, headers={"X-Mcp-User": "bob"})
            until(lambda: len(raw.calls) == 2, "the call to arrive")
            with page.expect_request("**/api/v1/sessions?*"):
                answer(page, "Close")
            page.unroute("**/api/v1/sessions")
            expect(question).to_contain_text("1 call in flight will fail")
        finally:
            raw.release.set()
    assert not call.result()["result"].get("isError")
    expect(question).to_contain_text("It has no call in flight")
    answer(page, "Close")
    expect(toast(page)).to_have_text("Closed the session.")
