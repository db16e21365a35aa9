"""Runs the commands of docs/backup.md as they are written there, and holds the restored state to what it says."""

import os
import re
import stat
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event
from typing import Any

from rig import BINARY, DEMO, E2E, ROOT, Proxy, Rig, until
from rig.postgres import running_postgres

LEDGER = {"command": sys.executable, "args": [str(E2E / "servers/ledger_server.py")], "inheritEnv": ["REPLICA"]}
CONFIG = {
    "mcpServers": {
        "ledger": LEDGER | {"isolation": "shared"},
        "personal": LEDGER | {"env": {"TOKEN": "${secret:token}"}},
        "demo": DEMO,
    },
    "sidecar": {"stateName": "shop"},
}
KEY = {"MCP_SIDECAR_STATE_KEY": "0123456789abcdef" * 4}


def documented(store: str) -> list[str]:
    """The scripts that back this store up, and that restore it."""
    section = (ROOT / "docs/backup.md").read_text().split(f"\n## {store}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def run(rig: Rig, script: str, env: Mapping[str, str]) -> None:
    subprocess.run(["sh", "-eu", "-c", script], cwd=rig.folder, env={**os.environ, **env}, check=True)


def start(rig: Rig, name: str, env: Mapping[str, str]) -> Proxy:
    return rig.proxy(CONFIG, {**env, "REPLICA": name}, name)


def record(proxy: Proxy, id: str, user: str, server: str = "ledger", is_keyed: bool = True) -> str:
    """The name of the proxy that has run the call, or else its outcome."""
    meta = {"mcp-sidecar/idempotencyKey": id} if is_keyed else {}
    result = proxy.call(f"{server}__record", {"id": id}, meta, {"X-Mcp-User": user})["result"]
    failure = result.get("_meta", {}).get("mcp-sidecar/error")
    return str(failure["outcome"] if failure else result["content"][0]["text"])


def ledger(rig: Rig, name: str) -> Counter[str]:
    return Counter((rig.folder / f"{name}.ledger").read_text().split())


def paused(proxy: Proxy) -> set[str]:
    return {server["name"] for server in proxy.admin("GET", "/servers") if server["paused"]}


@contextmanager
def writing(proxy: Proxy) -> Iterator[None]:
    """Keyed calls go on during the block, and none may fail."""
    stop, begun = Event(), Event()

    def write() -> None:
        for number in count():
            assert record(proxy, f"busy-{number}", "busy") == proxy.config.stem
            begun.set()
            if stop.is_set():
                return

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            until(lambda: begun.is_set() or writer.done(), "the first write")
            yield
        finally:
            stop.set()
        writer.result()


def fill(proxy: Proxy) -> None:
    for user in ("ann", "bob"):
        proxy.admin("PUT", f"/users/{user}/secrets/token", {"value": f"secret-of-{user}"})
    proxy.admin("PUT", "/profiles/kept", {"servers": ["ledger"]})
    proxy.admin("POST", "/servers/demo/pause")
    assert record(proxy, "before", "ann") == proxy.config.stem


def move_on(proxy: Proxy) -> None:
    """What happens after the backup."""
    assert record(proxy, "since", "ann") == proxy.config.stem
    proxy.admin("DELETE", "/users/bob")
    proxy.admin("PUT", "/profiles/lost", {"servers": ["ledger"]})
    proxy.admin("POST", "/servers/demo/resume")


def check_restored(proxy: Proxy, original: str) -> None:
    name = proxy.config.stem
    assert [profile["name"] for profile in proxy.admin("GET", "/profiles")] == ["kept"]
    assert paused(proxy) == {"demo"}
    assert record(proxy, "before", "ann") == original
    assert record(proxy, "since", "ann") == name
    assert record(proxy, "back", "bob", "personal") == name


def check_needs_its_key(rig: Rig, proxy: Proxy, env: Mapping[str, str]) -> None:
    other: dict[str, Any] = {**os.environ, **env, "REPLICA": "none", "MCP_SIDECAR_STATE_KEY": "fedcba9876543210" * 4}
    argv = [str(BINARY), "serve", "--config", str(proxy.config), "--listen=127.0.0.1:0", "--ops-listen=127.0.0.1:0"]
    assert rig.spawn("other-key", argv, env=other).wait(60) == 2
    assert "MCP_SIDECAR_STATE_KEY" in (rig.folder / "other-key.log").read_text()


def test_sqlite_is_backed_up_while_it_serves_and_restored_in_place_or_elsewhere(rig: Rig) -> None:
    back_up, restore = documented("SQLite")
    here, elsewhere = (KEY | {"MCP_SIDECAR_STATE_DIR": str(rig.folder / it)} for it in ("here", "elsewhere"))
    original = start(rig, "original", here)
    fill(original)
    with writing(original):
        run(rig, back_up, here)
    move_on(original)
    backup, seen = rig.folder / "state.backup", ledger(rig, "original")
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert b"secret-of-" not in backup.read_bytes()

    run(rig, restore, elsewhere)
    check_needs_its_key(rig, original, elsewhere)
    check_restored(start(rig, "copy", elsewhere), "original")
    assert ledger(rig, "original") == seen

    original.process.kill()
    original.process.wait()
    run(rig, restore, here)
    check_restored(start(rig, "restored", here), "original")


def test_postgresql_is_restored_beside_its_live_replicas_and_no_call_reaches_them(rig: Rig) -> None:
    back_up, restore = documented("PostgreSQL")
    with running_postgres(rig) as database:
        copy_url = f"{database.url.rpartition('/')[0]}/restored"
        common = KEY | {"PATH": f"{database.programs}:{os.environ['PATH']}"}
        live, restored = (common | {"MCP_SIDECAR_STORE": url} for url in (database.url, copy_url))
        a, b = start(rig, "a", live), start(rig, "b", live)
        fill(a)
        homes = {"ann": "a", "bob": "b"}
        assert record(b, "at-home", "bob") == "b"
        with writing(a):
            run(rig, back_up, live)
        move_on(a)
        assert stat.S_IMODE((rig.folder / "state.dump").stat().st_mode) == 0o600
        seen = ledger(rig, "a"), ledger(rig, "b")

        database.query("CREATE DATABASE restored")
        run(rig, restore, restored)
        assert len(database.query("SELECT DISTINCT lease FROM mcp_sidecar_homes", copy_url)) == 2
        check_needs_its_key(rig, a, restored | {"MCP_SIDECAR_STATE_DIR": str(rig.folder / "other-state")})
        copy, serials = start(rig, "copy", restored), count()

        def serves_all() -> bool:
            answers = {record(copy, f"drill-{next(serials)}", user, is_keyed=False) for user in homes}
            assert answers <= {"not_sent", "copy"}
            return answers == {"copy"}

        until(serves_all, "the copy to end the leases that it has found")
        check_restored(copy, "a")
        assert (ledger(rig, "a"), ledger(rig, "b")) == seen

        # A pause takes effect only through the log of changes, so the trigger and its functions have come along.
        copy.admin("POST", "/servers/ledger/pause")
        assert paused(copy) == {"demo", "ledger"}
        assert paused(a) == paused(b) == set()
        assert [record(b, f"live-{user}", user) for user in homes] == list(homes.values())
