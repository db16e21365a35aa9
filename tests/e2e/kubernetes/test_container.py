"""The conditions of a container, with no engine: PID 1, not root, no home folder, a read-only root."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from kubernetes.node import images
from rig import BINARY, DEMO, E2E, Proxy, Rig, free_port, http, until

USER = 65532
# The user has no entry in /etc/passwd and no capabilities, so file modes bind it even if the tests run as root.
UNSHARE = f"/usr/bin/unshare --map-user={USER} --map-group={USER} --pid --fork --kill-child --mount-proc".split()


def children(pid: int) -> list[int]:
    """Zombies included."""
    listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True, text=True)
    return [int(child) for child in listed.stdout.split()]


def contain(rig: Rig, argv: list[str], env: dict[str, str]) -> tuple[Proxy, int]:
    """Returns the proxy, whose exit status `unshare` passes on, and the outside id of its PID 1."""
    port, ops_port = free_port(), free_port()
    addresses = ["--listen", f"127.0.0.1:{port}", "--ops-listen", f"127.0.0.1:{ops_port}"]
    process = rig.spawn("container", [*UNSHARE, *argv, "serve", *addresses], env=env)
    proxy = Proxy(process, Path(env["MCP_SIDECAR_CONFIG"]), port, ops_port)
    until(lambda: process.poll() is not None or http("GET", f"{proxy.ops}/readyz")[0] == 200, "the proxy")
    assert process.poll() is None, (rig.folder / "container.log").read_text()

    [init] = children(process.pid)
    assert re.search(r"^NSpid:.*\s1$", Path(f"/proc/{init}/status").read_text(), re.MULTILINE)
    return proxy, init


def serve(rig: Rig, servers: Any, **env: str) -> tuple[Proxy, int]:
    config = rig.folder / "config.json"
    config.write_text(json.dumps({"mcpServers": servers}))
    return contain(rig, [str(BINARY)], {"MCP_SIDECAR_CONFIG": str(config), **env})


def stop(proxy: Proxy, init: int) -> None:
    os.kill(init, signal.SIGTERM)
    assert proxy.process.wait(60) == 0


def echoes(proxy: Proxy) -> bool:
    return bool(proxy.call("demo__echo", {"text": "hello"})["result"]["content"][0]["text"] == "hello")


def test_orphans_are_reaped(rig: Rig) -> None:
    script = f'(/bin/sleep 3600 & /bin/sleep 3600 &); exec "{BINARY}" demo-server'
    proxy, init = serve(rig, {"demo": {"command": "/bin/sh", "args": ["-c", script]}})

    def orphans() -> list[int]:
        return [pid for pid in children(init) if Path(f"/proc/{pid}/comm").read_text() == "sleep\n"]

    until(lambda: len(orphans()) == 2, "PID 1 to adopt the orphans")
    for orphan in orphans():
        os.kill(orphan, signal.SIGKILL)
    until(lambda: len(children(init)) == 1, "PID 1 to reap them")
    assert echoes(proxy)
    stop(proxy, init)


def test_sigterm_lets_a_call_finish_and_exits_0(rig: Rig) -> None:
    ledger = {"command": sys.executable, "args": [str(E2E / "servers/ledger_server.py")], "env": {"REPLICA": "pod"}}
    proxy, init = serve(rig, {"ledger": ledger})
    (rig.folder / "pod.hold").touch()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(proxy.call, "ledger__record", {"id": "last"})
        until((rig.folder / "pod.held.last").exists, "the call to arrive")
        os.kill(init, signal.SIGTERM)
        until(lambda: http("GET", f"{proxy.ops}/readyz") == (503, "draining\n"), "the drain")
        (rig.folder / "pod.hold").unlink()
        assert call.result()["result"]["content"][0]["text"] == "pod"
    assert proxy.process.wait(60) == 0


def test_a_bad_config_exits_2(rig: Rig) -> None:
    assert rig.spawn("container", [*UNSHARE, BINARY, "serve", "--config", "missing.json"]).wait(60) == 2


@pytest.mark.parametrize("env", [{}, {"MCP_SIDECAR_STATE_DIR": "read-only"}], ids=["no home", "read-only state"])
def test_it_serves_and_warns_with_nowhere_to_keep_state(rig: Rig, env: dict[str, str]) -> None:
    (rig.folder / "read-only").mkdir(0o555)
    proxy, init = serve(rig, {"demo": DEMO}, **env)
    assert echoes(proxy)
    stop(proxy, init)
    assert "can't be kept" in (rig.folder / "container.log").read_text()


def test_the_minimal_images_files_are_all_that_it_needs(rig: Rig) -> None:
    """Runs the proxy with the folder of those files as its root."""
    image = images.minimal(rig.folder)
    root, env = image.root, image.env

    # What a container's runtime mounts.
    config, state = (root / env[f"MCP_SIDECAR_{name}"].lstrip("/") for name in ("CONFIG", "STATE_DIR"))
    for folder in (config.parent, state, root / "proc"):
        folder.mkdir()
    # By name, which takes the resolver.
    remote = rig.proxy({"mcpServers": {"demo": DEMO}}).url.replace("127.0.0.1", "localhost")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    config.write_text(json.dumps({"mcpServers": {"demo": DEMO, "remote": {"url": remote}}}))
    for folder in [root, *filter(Path.is_dir, root.rglob("*"))]:
        folder.chmod(0o755 if folder == state else 0o555)

    proxy, init = contain(rig, [f"--root={root}", "mcp-sidecar"], env)
    assert echoes(proxy)
    assert not proxy.call("remote__demo__now")["result"].get("isError")
    stop(proxy, init)
    assert (state / "state.db").is_file()
