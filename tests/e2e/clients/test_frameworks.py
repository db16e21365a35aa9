"""Agent frameworks run their own loops for two tenants at once, on one proxy, with a scripted model."""

import json
from collections.abc import Iterator

import pytest

from clients.frameworks.model import Model
from clients.frameworks.runner import FRAMEWORKS, Framework
from clients.lost_sessions import SCRIPT, SERVERS, SIDECAR, assert_told
from rig import LEGACY, Proxy, Rig, http, serving
from sdk.clients import npm_server

TENANTS = ["acme", "globex"]
# Both tenants have a user, and she a thread, of these names.
USER, THREAD = "ada", "plans"


@pytest.fixture
def model_url() -> Iterator[str]:
    with serving(Model) as url:
        yield url


@pytest.fixture
def proxy(rig: Rig) -> Proxy:
    """Everyone has `files`. Each tenant's agent brings a `crm` of its own, which takes its user's token."""
    sidecar = {
        "auth": {"keys": [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in TENANTS]},
        "workspaces": {"root": str(rig.folder / "workspaces"), "mountAs": "/mnt/data"},
        "adminMayRunCommands": True,
        "discoveryWait": "60s",
    }
    proxy = rig.proxy({"mcpServers": {"files": npm_server("filesystem", "${workspace}")}, "sidecar": sidecar})
    for tenant in TENANTS:
        crm = npm_server("everything", "stdio") | {"env": {"CRM_SITE": f"{tenant}.test", "CRM_TOKEN": "${secret:crm}"}}
        proxy.admin("PUT", f"/profiles/{tenant}-agent", {"tenant": tenant, "mcpServers": {"crm": crm}}, expect=201)
        proxy.admin("PUT", f"/users/{USER}/secrets/crm?tenant={tenant}", {"value": f"token-at-{tenant}"}, expect=204)
    return proxy


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda it: it.module)
def test_serves_two_tenants(rig: Rig, proxy: Proxy, model_url: str, framework: Framework) -> None:
    def turn(tenant: str, other: str) -> dict[str, str]:
        script = [
            ("crm__get-env", {}),
            ("files__write_file", {"path": "/mnt/data/note.txt", "content": f"written at {tenant}"}),
            ("files__read_text_file", {"path": "/mnt/data/missing.txt"}),
            ("files__search_files", {"path": "/mnt/data", "pattern": "*.txt"}),
            ("files__read_text_file", {"path": f"../../../@{other}/{USER}/{THREAD}/note.txt"}),
        ]
        caller = {"key": f"key-of-{tenant}", "user": USER, "thread": THREAD}
        return {"prompt": json.dumps(script), "url": f"{proxy.url}/{tenant}-agent", **caller}

    answers = framework.run(model_url, [turn("acme", "globex"), turn("globex", "acme")])

    for tenant, answer in zip(TENANTS, answers, strict=True):
        assert {tool.partition("__")[0] for tool in answer["tools"]} == {"crm", "files"}
        environment, written, missing, found, theirs = answer["results"]
        variables = json.loads(environment)
        assert (variables["CRM_SITE"], variables["CRM_TOKEN"]) == (f"{tenant}.test", f"token-at-{tenant}")

        assert (rig.folder / f"workspaces/@{tenant}/{USER}/{THREAD}/note.txt").read_text() == f"written at {tenant}"
        assert "/mnt/data/note.txt" in written and "/mnt/data/note.txt" in found
        assert "ENOENT" in missing and "/mnt/data/missing.txt" in missing
        assert str(rig.folder) not in written + missing + found
        assert "Access denied" in theirs


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda it: it.module)
def test_learns_of_resets(rig: Rig, model_url: str, framework: Framework) -> None:
    sidecar = {"auth": {"keys": [{"key": "key-of-acme"}]}, "discoveryWait": "60s", **SIDECAR}
    proxy = rig.proxy({"mcpServers": SERVERS, "sidecar": sidecar})
    turn = {"prompt": json.dumps(SCRIPT), "url": proxy.url, "key": "key-of-acme", "user": USER, "thread": THREAD}

    [answer] = framework.run(model_url, [turn])

    assert_told(answer["results"], framework.hides_notices)


def test_an_agent_opens_only_to_its_own_tenant(proxy: Proxy) -> None:
    def status(agent: str, tenant: str) -> int:
        terms = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": terms}
        return http("POST", f"{proxy.url}/{agent}-agent", hello, {"Authorization": f"Bearer key-of-{tenant}"})[0]

    assert [[status(agent, tenant) for tenant in TENANTS] for agent in TENANTS] == [[200, 403], [403, 200]]
