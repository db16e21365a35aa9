"""The status page's editor of servers."""

import json
import re

from playwright.sync_api import Page, Route, expect

from page.status_page import (
    MAY_RUN_COMMANDS,
    answer,
    button,
    panel,
    press,
    press_and_hold,
    save_edit,
    server,
    sign_in,
    toast,
    unfold,
    verdict,
    watched_page,  # noqa: F401
)
from rig import DEMO, Proxy, Rig, free_port
from servers import scripted_server
from servers.raw_server import RawServer, raw_server  # noqa: F401


def edit(page: Page, proxy: Proxy, name: str) -> None:
    sign_in(page, proxy)
    unfold(page, name)
    press(page, f"Edit {name}")
    # The form is filled once the server has been fetched.
    expect(page.locator("#editor")).to_be_visible()


def test_a_remote_server_is_tested_added_edited_disabled_and_deleted(rig: Rig, page: Page) -> None:
    remote = rig.proxy({"mcpServers": {"demo": DEMO}, "sidecar": {"auth": {"keys": [{"key": "k" * 32}]}}}, name="far")
    proxy = rig.proxy({"mcpServers": {}})
    sign_in(page, proxy)

    press(page, "Add server")
    page.get_by_label("Name", exact=True).fill("far/away")
    page.get_by_label("URL").fill("not a URL")
    press(page, "Save")
    expect(verdict(page)).to_contain_text("url")
    page.get_by_label("URL").fill(f"{remote.url}?tenant=secret-tenant")
    press(page, "Test")
    expect(verdict(page)).to_contain_text("401")
    page.get_by_label("Headers").fill(f"Authorization: Bearer {'k' * 32}\nX-Spare: unused")
    press(page, "Test")
    expect(verdict(page)).to_have_text("It works, and offers 5 tools.")
    assert proxy.admin("GET", "/servers") == []
    press(page, "Save")

    added = unfold(page, "far/away")
    press(page, "Edit far/away")
    expect(page.get_by_label("URL")).to_have_value(f"{remote.url}?tenant=***")
    expect(page.get_by_label("Headers")).to_have_value("authorization: ***\nx-spare: ***")
    page.get_by_label("URL").fill(f"{remote.url}/?tenant=***")
    press(page, "Save")
    expect(verdict(page)).to_contain_text("url: to change it, type the secret again")
    page.get_by_label("URL").fill(f"{remote.url}?tenant=***")
    page.get_by_label("Headers").fill("authorization: ***")
    page.get_by_label("Allow tools").fill("*echo, *now")
    assert save_edit(page) == {"headers": {"x-spare": None}, "allowTools": ["*echo", "*now"]}
    # It still connects, so the edit has kept the key.
    press(page, "Refresh far/away")
    expect(toast(page)).to_have_text("far/away offers 2 tools.")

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


def test_a_program_is_tested_with_its_stderr_added_and_edited(rig: Rig, page: Page) -> None:
    tools_file = rig.folder / "tools.json"
    entry = scripted_server.entry(tools_file, {"old": ""}, "--token", "secret-token")
    sign_in(page, rig.proxy({"mcpServers": {}} | MAY_RUN_COMMANDS))

    press(page, "Add server")
    page.get_by_label("Name", exact=True).fill("local")
    page.get_by_label("Local program").check()
    page.get_by_label("Command").fill(entry["command"])
    page.get_by_role("dialog").get_by_label("Arguments").fill("\n".join(entry["args"]))
    page.get_by_label("Environment").fill("NOTE=a=1")
    page.get_by_label("Withhold new and changed tools").check()
    page.get_by_label("Other keys").fill('{"prefix": "mine"}')
    press(page, "Test")
    expect(panel(verdict(page), "Stderr")).to_contain_text("--token *** a=1")
    press(page, "Save")
    local = unfold(page, "local")
    press(page, "Refresh local")
    expect(toast(page)).to_have_text("local offers 1 tool.")
    expect(panel(local, "Stderr")).to_contain_text("--token *** a=1")

    press(page, "Edit local")
    page.get_by_label("Environment").fill("NOTE=b=2")
    page.get_by_label("Other keys").fill("")
    assert save_edit(page) == {"env": {"NOTE": "b=2"}, "prefix": None}


def test_an_argument_is_changed_without_retyping_the_masked_ones(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}} | MAY_RUN_COMMANDS)
    args = ["--token", "first-secret", "--api-key", "second-secret", "", " two\nlines", "old"]
    entry = scripted_server.entry(rig.folder / "tools.json", {"read": ""}, *args)
    proxy.admin("POST", "/servers", {"name": "local"} | entry)
    edit(page, proxy, "local")
    arguments = page.get_by_role("dialog").get_by_label("Arguments")
    shown = arguments.input_value()

    # A mask under another flag could stand for either secret.
    arguments.fill(shown.replace("--token", "--password"))
    press(page, "Save")
    expect(verdict(page)).to_contain_text("type the secret again")

    arguments.fill(shown.replace("--token\n***\n", "").replace("\nold", "\nnew"))
    assert save_edit(page)["args"] == [*entry["args"][:2], "--api-key", {"keep": 5}, "", " two\nlines", "new"]
    assert proxy.admin("GET", "/servers/local")["args"][2:] == ["--api-key", "***", "", " two\nlines", "new"]


def test_a_disabled_server_shows_its_headers_and_its_url_as_stored(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    url = f"http://127.0.0.1:{free_port()}/group%2Fproject/mcp"
    proxy.admin("POST", "/servers", {"name": "git", "url": url, "headers": {"X-Key": "secret"}, "enabled": False})
    edit(page, proxy, "git")
    expect(page.get_by_label("URL")).to_have_value(url)
    expect(page.get_by_label("Headers")).to_have_value(re.compile(r"^x-key: \*\*\*$", re.IGNORECASE))
    page.get_by_label("URL").fill(f"{url}/v2")
    page.get_by_label("Headers").fill("")
    assert save_edit(page) == {"url": f"{url}/v2", "headers": None}
    assert proxy.admin("GET", "/servers/git")["headerNames"] == []


def test_it_asks_before_a_new_origin_drops_the_secrets(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    old, new = (f"http://127.0.0.1:{free_port()}/mcp" for _ in range(2))
    proxy.admin("POST", "/servers", {"name": "docs", "url": old, "headers": {"x-key": "secret"}})
    edit(page, proxy, "docs")
    page.get_by_label("URL").fill(new)
    press(page, "Save")
    expect(page.get_by_role("alertdialog")).to_contain_text("stored headers (x-key) and any OAuth")
    answer(page, "Cancel")
    assert proxy.admin("GET", "/servers/docs")["headerNames"] == ["x-key"]

    press(page, "Save")
    answer(page, "Move")
    expect(toast(page)).to_contain_text("Saved docs, but it does not work")
    moved = proxy.admin("GET", "/servers/docs")
    assert (moved["url"], moved["headerNames"]) == (new, [])


def test_it_warns_of_a_filter_that_matches_nothing(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}} | MAY_RUN_COMMANDS)
    proxy.admin("POST", "/servers", {"name": "docs"} | scripted_server.entry(rig.folder / "tools.json", {"crash": ""}))
    edit(page, proxy, "docs")
    page.get_by_label("Deny tools").fill("docs__crash")
    save_edit(page)
    expect(toast(page)).to_contain_text(re.compile("with a warning.*docs__crash", re.DOTALL))
    expect(server(page, "docs").locator("summary")).to_contain_text("docs__crash")
    press(page, "Dismiss")
    expect(toast(page)).to_be_empty()


def test_a_slow_test_says_nothing_of_a_url_typed_since(rig: Rig, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    sign_in(page, proxy)
    held: list[Route] = []
    page.route("**/api/v1/test", lambda route: held.append(route), times=1)
    press(page, "Add server")
    page.get_by_label("Name", exact=True).fill("slow")
    page.get_by_label("URL").fill(proxy.url)
    with page.expect_request("**/api/v1/test"):
        press(page, "Test")
    expect(verdict(page)).to_have_text("Connecting…")

    # The request is given up, so its answer can never be shown.
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/test")):
        page.get_by_label("URL").fill(f"http://127.0.0.1:{free_port()}/mcp")
    expect(verdict(page)).to_be_empty()
    press(page, "Test")
    expect(verdict(page)).to_contain_text("refused")


def test_a_url_keeps_its_variable_and_hides_a_bare_query(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    proxy.admin("POST", "/servers", {"name": "own", "url": raw.origin + "/users/${caller:user}/mcp"})
    proxy.admin("POST", "/servers", {"name": "keyed", "url": f"{raw.origin}/mcp?SECRET"})
    edit(page, proxy, "own")
    expect(server(page, "keyed").locator(".endpoint")).to_have_text(f"{raw.origin}/mcp?***")
    page.get_by_label("URL").fill(page.get_by_label("URL").input_value() + "/v2")
    save_edit(page)
    expect(toast(page)).to_contain_text("Saved own, but it was not checked")
    proxy.call("own__act", headers={"X-Mcp-User": "ada"})
    assert [path for path, _, _ in raw.calls] == ["/users/ada/mcp/v2"]


def test_nothing_that_is_typed_is_dropped_or_rounded(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    settings = {"maxMemoryBytes": 9007199254740993}
    proxy.admin("POST", "/servers", {"name": "raw", "headers": {"x-key": "old"}} | raw.entry | settings)
    edit(page, proxy, "raw")
    headers, others = page.get_by_label("Headers"), page.get_by_label("Other keys")
    expect(others).to_have_value(json.dumps(settings, indent=2))
    for text, complaint in [
        ('{"headers": {"x-more": "1"}}', "headers is set by its own field"),
        ('{"urls": []}', "urls is set by its own field"),
        ('{"oauth": {"scope": "a", "scope": "b"}}', "scope is given twice"),
        ('{\n  "warm" 1\n}', "expected a colon at line 2, column 10"),
    ]:
        others.fill(text)
        press(page, "Save")
        expect(verdict(page)).to_contain_text(f"Other keys: {complaint}")

    # As floats, the two numbers are equal.
    others.fill('{"maxMemoryBytes": 9007199254740992}')
    headers.fill("x-key: one\nX-Key: two")
    press(page, "Save")
    expect(verdict(page)).to_have_text("headers: X-Key is given twice")
    headers.fill("x-key: new\nx-key: ***")
    assert save_edit(page) == {"headers": {"x-key": "new"}, "maxMemoryBytes": 9007199254740992}
    proxy.call("raw__act")
    assert [sent["x-key"] for _, sent, _ in raw.calls] == ["new"]


def test_a_late_answer_leaves_the_next_form_alone(rig: Rig, raw: RawServer, page: Page) -> None:
    proxy = rig.proxy({"mcpServers": {}})
    proxy.admin("POST", "/servers", {"name": "raw"} | raw.entry)
    sign_in(page, proxy)
    unfold(page, "raw")
    name = page.get_by_label("Name", exact=True)
    for others, news in [('{"warm": "many"}', "Edit raw: warm"), ("", "Saved raw.")]:
        press(page, "Edit raw")
        page.get_by_label("Other keys").fill(others)
        held = press_and_hold(page, page, "Save", "**/api/v1/servers/raw")
        press(page, "Cancel")
        press(page, "Add server")
        name.fill("next")
        expect(button(page, "Save")).to_be_enabled()
        held.continue_()
        expect(toast(page)).to_contain_text(news)
        expect(name).to_have_value("next")
        expect(verdict(page)).to_be_empty()
        press(page, "Cancel")

    held = press_and_hold(page, page, "Edit raw", "**/api/v1/servers/raw")
    press(page, "Add server")
    name.fill("next")
    held.continue_()
    expect(page.locator('[data-action="editServer"]')).to_be_enabled()
    expect(name).to_have_value("next")
