"""The proxy installs the packages of `npx` and `uvx` entries, with the real npm and uv and a registry on loopback."""

import fcntl
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from clients.real.turn import why_no_namespaces
from clients.windows.client import Client
from clients.windows.laptop import Server, new_laptop
from packages.publishing import NpmPublisher, Publisher, PythonPublisher, tools_of
from packages.registry import LAUNCHERS_PATH, Registry, new_registry
from rig import BINARY, Proxy, Rig, until
from sdk.clients import text_of

FAILED = "mcp_sidecar_server_install_failed"
# Runs a command in a mount namespace of its own, where the folder that is named before it is read-only.
WITH_READ_ONLY = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"']


@dataclass
class Process:
    """What a made-up server says of itself."""

    version: str
    library: str
    file: str
    args: list[str]
    env: dict[str, str]
    pid: int
    parent: int


@dataclass
class Host:
    """A machine whose proxies and commands share a home folder and a folder of installs."""

    rig: Rig

    @property
    def installs(self) -> Path:
        return self.rig.folder / "installs"

    @property
    def env(self) -> dict[str, str]:
        home = self.rig.folder / "home"
        return {"PATH": LAUNCHERS_PATH, "HOME": str(home), "MCP_SIDECAR_INSTALL_DIR": str(self.installs)}

    def serve(self, servers: Mapping[str, Any], name: str = "proxy", discovery_wait: str = "60s") -> Proxy:
        """Returns once the servers are listed, or the wait is over."""
        config = {"mcpServers": servers, "sidecar": {"discoveryWait": discovery_wait}}
        return self.rig.proxy(config, name=name, inherited=self.env)

    def run(
        self, servers: Mapping[str, Any], *args: str, status: int = 0, wrapper: Sequence[str | Path] = ()
    ) -> subprocess.CompletedProcess[str]:
        config = self.rig.folder / "command.json"
        config.write_text(json.dumps({"mcpServers": servers}))
        argv = [*wrapper, BINARY, "--config", config, *args]
        done = subprocess.run(argv, cwd=self.rig.folder, env=self.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def trees(self, package: str) -> set[Path]:
        return set(self.installs.glob(f"{package}-*/trees/*"))

    def tree_of(self, process: Process) -> Path | None:
        return next((it for it in Path(process.file).parents if it in self.trees("*")), None)

    def forget_downloads(self) -> None:
        """Empties the launchers' own caches."""
        shutil.rmtree(self.env["HOME"])

    def let_an_hour_pass(self) -> None:
        """Makes every package's check due."""
        for record in self.installs.glob("*/*.json"):
            # A proxy holds the same lock while it reads or changes a record.
            lock = os.open(record.parent, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                record.write_text(json.dumps(json.loads(record.read_text()) | {"checkedAt": 0}))
            finally:
                os.close(lock)


@pytest.fixture
def host(rig: Rig) -> Host:
    return Host(rig)


@pytest.fixture
def registry() -> Iterator[Registry]:
    with new_registry() as registry:
        yield registry


@pytest.fixture(params=[NpmPublisher, PythonPublisher], ids=["npx", "uvx"])
def publisher(request: pytest.FixtureRequest, registry: Registry) -> Publisher:
    """It has published version 1.0.0 of `notes`."""
    publisher: Publisher = request.param(registry)
    publisher.first_release("notes")
    return publisher


def describe(proxy: Proxy, server: str, thread: str = "default") -> Process:
    result = proxy.call(f"{server}__describe", headers={"X-Mcp-Thread": thread})
    assert "result" in result and not result["result"].get("isError"), result
    return Process(**json.loads(text_of(result["result"])))


def describe_each(proxy: Proxy, servers: Mapping[str, Any], thread: str = "default") -> dict[str, Process]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(servers, threads.map(lambda it: describe(proxy, it, thread), servers), strict=True))


def listed_tools(proxy: Proxy, server: str, thread: str = "default") -> list[str]:
    tools = proxy.request("tools/list", {}, {"X-Mcp-Thread": thread})["result"]["tools"]
    return [it["name"].removeprefix(f"{server}__") for it in tools if it["name"].startswith(f"{server}__")]


def install_of(proxy: Proxy, server: str) -> Any:
    return proxy.admin("GET", f"/servers/{server}")["install"]


def list_until(proxy: Proxy, condition: Callable[[], Any], what: str) -> None:
    """A client's list request sets off the checks that are due, unless its thread has called the server already."""
    until(lambda: proxy.request("tools/list", {}, {"X-Mcp-Thread": "with-no-session"}) and condition(), what)


def downloads(registry: Registry) -> list[str]:
    return [path for path in registry.requests if path.endswith((".tgz", ".whl"))]


def test_a_server_runs_with_no_launcher_and_starts_again_with_the_registry_down(
    host: Host, publisher: Publisher
) -> None:
    args = ["--yes", "two words", "--from", "${caller:thread}"]
    servers = {"notes": publisher.entry("notes", *args, env={"NOTES_TOKEN": "token"})}
    proxy = host.serve(servers)

    first = describe(proxy, "notes", "plans")
    assert host.tree_of(first)
    assert first.parent == proxy.process.pid
    assert first.args == ["--yes", "two words", "--from", "plans"]
    assert first.env["NOTES_TOKEN"] == "token"
    assert first.env["PATH"].endswith(f":{LAUNCHERS_PATH}")
    assert Path(shutil.which("notes", path=first.env["PATH"]) or "").is_relative_to(host.installs)
    report = proxy.admin("GET", "/servers/notes")
    assert report["version"] == "1.0.0"
    nothing_else = dict.fromkeys(["nextVersion", "progress", "problem"])
    assert report["install"] == {"package": "notes", "version": "1.0.0", **nothing_else}

    proxy.process.terminate()
    proxy.process.wait()
    publisher.registry.go_down()
    host.forget_downloads()
    host.let_an_hour_pass()
    proxy = host.serve(servers)

    assert describe(proxy, "notes").file == first.file
    list_until(proxy, lambda: install_of(proxy, "notes")["problem"], "the check to fail")
    assert "version 1.0.0 stays" in install_of(proxy, "notes")["problem"]
    assert describe(proxy, "notes", "later").file == first.file


def test_a_release_reaches_only_new_sessions_of_entries_that_follow_releases(host: Host, publisher: Publisher) -> None:
    publisher.first_release("exact", "locked")
    servers = {
        "exact": publisher.entry("exact@1.0.0"),
        "locked": publisher.entry("locked", install="locked"),
        "notes": publisher.entry("notes"),
    }
    # A proxy that begins with no tree plans a check of its own, which the hour below would make due.
    host.run(servers, "install")
    proxy = host.serve(servers)
    old = describe_each(proxy, servers, "old")
    for name in servers:
        publisher.server(name, "2.0.0")
    publisher.registry.requests.clear()

    host.let_an_hour_pass()
    # Checks take turns, so one that these sessions set off would come before that of `notes`.
    for name in ("exact", "locked"):
        describe(proxy, name, "meanwhile")
    list_until(proxy, lambda: install_of(proxy, "notes")["nextVersion"] == "2.0.0", "the background check")

    assert install_of(proxy, "notes")["version"] == "1.0.0"
    assert [path for path in publisher.registry.requests if "notes" not in path] == []
    new = describe_each(proxy, servers, "new")
    assert {name: it.version for name, it in new.items()} == {"exact": "1.0.0", "locked": "1.0.0", "notes": "2.0.0"}
    assert proxy.admin("GET", "/servers/notes")["version"] == "2.0.0"
    assert describe(proxy, "notes", "old") == old["notes"]
    for thread, version in (("old", "1.0.0"), ("new", "2.0.0"), ("with-no-session", "2.0.0")):
        assert listed_tools(proxy, "notes", thread) == tools_of(version), thread

    assert "updated from 1.0.0" in host.run(servers, "install", "--update", "locked").stdout
    assert describe(proxy, "locked", "told").version == "2.0.0"


def test_a_broken_release_leaves_the_last_good_one_until_a_good_one_follows(host: Host, publisher: Publisher) -> None:
    publisher.first_release("hangs", "dependent")
    servers = {name: publisher.entry(name) for name in ("notes", "hangs", "dependent")}
    proxy = host.serve(servers)
    good = describe_each(proxy, servers)
    assert proxy.metric(FAILED) == 0

    publisher.server("notes", "2.0.0", "crashes")
    publisher.library("hangs", "2.0.0", "hangs")
    publisher.library("dependent", "2.0.0", "crashes")
    host.let_an_hour_pass()
    list_until(proxy, lambda: all(install_of(proxy, it)["nextVersion"] for it in servers), "the background checks")

    for name, process in describe_each(proxy, servers, "trial").items():
        assert (process.file, process.library) == (good[name].file, "1.0.0")
        install = install_of(proxy, name)
        assert (install["version"], install["nextVersion"]) == ("1.0.0", None)
        assert "failed its trial" in install["problem"] and "1.0.0 stays" in install["problem"]
        assert proxy.metric(FAILED, server=name) == 1
        assert listed_tools(proxy, name, "with-no-session") == tools_of("1.0.0")
    assert "exit status: 1" in install_of(proxy, "notes")["problem"]
    assert "listed no tools" in install_of(proxy, "hangs")["problem"]
    assert "failed its trial" in host.run(servers, "install", "--update", "notes", status=1).stderr

    publisher.library("dependent", "3.0.0")
    host.run(servers, "install", "--update", "dependent")

    assert describe(proxy, "dependent", "mended").library == "3.0.0"
    assert install_of(proxy, "dependent")["problem"] is None
    assert (proxy.metric(FAILED, server="dependent"), proxy.metric(FAILED, server="notes")) == (0, 1)


def test_a_command_that_the_proxy_cannot_stand_in_for_runs_as_it_is(host: Host, publisher: Publisher) -> None:
    wrapper = host.rig.folder / publisher.launcher[0]
    wrapper.write_text(f'#!/bin/sh\nexec {wrapper.name} "$@"\n')
    wrapper.chmod(0o755)
    servers = {
        "shell-script": publisher.entry("notes") | {"command": str(wrapper)},
        "opted-out": publisher.entry("notes", install=False),
        "unknown-flag": publisher.entry("--quiet", "notes"),
        "callers-choice": publisher.entry("${caller:thread}"),
    }
    # Launchers that fill one cache at the same time can get in each other's way.
    for name, entry in servers.items():
        entry["env"]["HOME"] = str(host.rig.folder / name)
    proxy = host.serve(servers)

    for name, process in describe_each(proxy, servers, thread="notes").items():
        assert process.parent != proxy.process.pid, name
        assert install_of(proxy, name) is None, name
    assert not host.trees("*")


def test_a_projects_own_copy_or_registry_is_left_to_npx(host: Host, registry: Registry) -> None:
    NpmPublisher(registry).first_release("notes")
    home, with_copy, with_settings = (host.rig.folder / it for it in ("home", "with-copy", "with-settings"))
    home.mkdir()
    registry.write_settings(home)
    for project in (with_copy, with_settings):
        (project / "src").mkdir(parents=True)
        (project / "package.json").write_text("{}")
    subprocess.run(["npm", "install", "notes"], cwd=with_copy, env=host.env, check=True, capture_output=True)
    entry = {"command": "npx", "args": ["-y", "notes"]}
    servers = {project.name: entry | {"cwd": str(project / "src")} for project in (with_copy, with_settings)}

    with new_registry() as private:
        NpmPublisher(private).library("notes", "2.0.0")
        NpmPublisher(private).server("notes", "2.0.0")
        (with_settings / ".npmrc").write_text(f"registry={private.origin}/npm/\n")
        processes = describe_each(host.serve(servers), servers)

    assert Path(processes["with-copy"].file).is_relative_to(with_copy)
    assert processes["with-settings"].version == "2.0.0"
    assert not host.trees("*")


def test_a_failed_install_is_reported_and_its_command_runs_as_it_is(host: Host, publisher: Publisher) -> None:
    # The installer meets this, and the launcher after it doesn't.
    publisher.registry.fails_next_request = True
    proxy = host.serve({"notes": publisher.entry("notes")})

    assert describe(proxy, "notes").parent != proxy.process.pid
    install = install_of(proxy, "notes")
    assert install["version"] is None
    assert "runs as it is" in install["problem"] and "503" in install["problem"]
    assert proxy.metric(FAILED, server="notes") == 1
    assert not host.trees("notes")

    assert "can't be installed" in host.run({"absent": publisher.entry("absent")}, "install", status=1).stderr


def test_proxies_that_start_together_share_one_install_which_outlasts_connect_timeout(
    host: Host, publisher: Publisher
) -> None:
    registry, limit = publisher.registry, {"connectTimeout": "3s"}
    registry.downloads_go_on.clear()
    servers = {"notes": publisher.entry("notes", **limit)}
    proxies = [host.serve(servers, f"proxy{number}", discovery_wait="100ms") for number in range(3)]

    with ThreadPoolExecutor() as threads:
        try:
            calls = [threads.submit(describe, proxy, "notes", thread) for proxy in proxies for thread in ("a", "b")]
            until(lambda: downloads(registry), "a download to begin")
            until(lambda: all(install_of(it, "notes")["progress"] for it in proxies), "each proxy to show progress")
            waiting = [it for it in proxies if "another process" in install_of(it, "notes")["progress"]]
            assert len(waiting) == 2
            # A server that never answers shows that the limit has passed.
            silent = {"silent": {"command": "sleep", "args": ["600"], **limit}}
            assert "3s" in host.run(silent, "tools", status=1).stdout
            assert not any(call.done() for call in calls)
        finally:
            registry.downloads_go_on.set()
        processes = [call.result() for call in calls]

    [tree] = host.trees("notes")
    assert [host.tree_of(it) for it in processes] == [tree] * 6
    assert len([path for path in registry.requests if path in ("/npm/notes", "/simple/notes/")]) == 1
    # Each proxy's check in the background also takes the lock for a moment.
    until(lambda: not any(install_of(it, "notes")["progress"] for it in proxies), "no proxy to show progress")


def test_install_fills_a_folder_that_may_then_be_read_only(host: Host, publisher: Publisher) -> None:
    if reason := why_no_namespaces():
        pytest.skip(f"no namespace can be made here for a read-only mount: {reason}")
    # It could never be started here, as in an image's build.
    publisher.first_release("broken")
    publisher.server("broken", "1.0.0", "crashes")
    servers = {"notes": publisher.entry("notes"), "broken": publisher.entry("broken")}

    rows = [line.split() for line in host.run(servers, "install").stdout.splitlines()[1:]]
    assert sorted(rows) == [[name, name, "1.0.0", "installed"] for name in sorted(servers)]

    publisher.registry.go_down()
    host.forget_downloads()
    host.let_an_hour_pass()
    del servers["broken"]
    read_only: list[str | Path] = [*WITH_READ_ONLY, host.installs]
    assert "Read-only" in host.run(servers, "install", "--update", wrapper=read_only, status=1).stderr
    assert host.tree_of(Process(**json.loads(host.run(servers, "call", "notes__describe", wrapper=read_only).stdout)))
    assert "1.0.0" in host.run(servers, "tools", wrapper=read_only).stdout


def test_an_old_tree_is_removed_once_no_session_runs_it(host: Host, publisher: Publisher) -> None:
    servers = {"notes": publisher.entry("notes")}
    proxy = host.serve(servers)
    old = host.tree_of(describe(proxy, "notes", "old"))

    for version in ("2.0.0", "3.0.0"):
        publisher.server("notes", version)
        host.run(servers, "install", "--update")

    new = describe(proxy, "notes", "new")
    assert new.version == "3.0.0"
    assert host.trees("notes") == {old, host.tree_of(new)}

    proxy.admin("DELETE", "/sessions?thread=old")
    until(lambda: host.run(servers, "install") and host.trees("notes") == {host.tree_of(new)}, "the old tree to go")


def test_a_wrapped_entry_runs_its_launcher_only_until_the_package_is_installed(publisher: Publisher) -> None:
    def process_of(window: Client) -> Process:
        assert window.greet_and_list() == tools_of("1.0.0")
        return Process(**json.loads(window.call("describe", {})))

    server = Server("notes", [*publisher.launcher, "notes", "--flag"], "describe", {}, "")
    with new_laptop([server], {"shop", "blog"}) as laptop:
        publisher.registry.write_settings(laptop.home)
        laptop.import_servers([])
        with closing(laptop.start("notes", "shop")) as window:
            first = process_of(window)
            assert first.parent != window.process.pid
            until(lambda: laptop.installed_versions() == ["1.0.0"], "the install in the background")
            # The first may yet write beside its code, and the second must see that.
            with closing(laptop.start("notes", "blog")) as other:
                second = process_of(other)
                assert second.file == first.file
        pids = [first.pid, first.parent, second.pid, second.parent]
        until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the launchers' end")
        publisher.registry.go_down()

        window = laptop.start("notes", "blog")
        process = process_of(window)

        assert (process.parent, process.args) == (window.process.pid, ["--flag"])
        assert os.readlink(f"/proc/{process.pid}/cwd") == str(laptop.home / "blog")
        assert "1.0.0" in subprocess.check_output([BINARY, "status"], env=laptop.env, text=True)


def test_what_a_server_writes_beside_its_code_outlasts_updates(host: Host, publisher: Publisher) -> None:
    servers = {"notes": publisher.entry("notes")}
    proxy = host.serve(servers)
    first = describe(proxy, "notes")
    Path(first.file).with_name("graph.json").write_text("years of notes")

    publisher.library("notes", "2.0.0")
    assert "next session" in host.run(servers, "install", "--update").stdout
    assert describe(proxy, "notes", "beside the first").file == first.file

    proxy.process.terminate()
    proxy.process.wait()
    publisher.server("notes", "2.0.0", "crashes")
    host.run(servers, "install", "--update", status=1)
    for version in ("3.0.0", "4.0.0"):
        publisher.server("notes", version)
        host.run(servers, "install", "--update")

    last = Process(**json.loads(host.run(servers, "call", "notes__describe").stdout))
    assert (last.version, Path(last.file).with_name("graph.json").read_text()) == ("4.0.0", "years of notes")
    assert host.trees("notes") == {host.tree_of(last)}


def test_a_server_that_has_written_in_the_copy_of_npx_goes_on_running_there(host: Host, registry: Registry) -> None:
    publisher = NpmPublisher(registry)
    publisher.first_release("notes")

    def run(**keys: Any) -> Process:
        servers = {"notes": publisher.entry("notes", **keys)}
        return Process(**json.loads(host.run(servers, "call", "notes__describe").stdout))

    launched = run(install=False)
    assert host.tree_of(run())
    Path(launched.file).with_name("graph.json").write_text("years of notes")
    assert run().file == launched.file


def test_a_damaged_tree_gives_way_to_the_launcher_until_it_is_installed_again(host: Host, publisher: Publisher) -> None:
    proxy = host.serve({"notes": publisher.entry("notes@1.0.0")})
    Path(describe(proxy, "notes").file).unlink()

    assert not host.tree_of(describe(proxy, "notes", "damaged"))
    assert "no longer starts" in install_of(proxy, "notes")["problem"]

    host.let_an_hour_pass()
    list_until(proxy, lambda: install_of(proxy, "notes")["version"], "the new install")
    assert host.tree_of(describe(proxy, "notes", "mended"))


def test_the_launchers_other_forms_are_installed_too(host: Host, registry: Registry) -> None:
    npm, uv = NpmPublisher(registry), PythonPublisher(registry)
    for publisher in (npm, uv):
        publisher.first_release("notes", "extra")
    servers = {
        "package": npm.entry("-p", "notes", "--package=extra", "notes", "--flag"),
        "exec": npm.entry() | {"command": "npm", "args": ["exec", "--yes", "notes", "--", "--flag"]},
        "from": uv.entry("--from", "notes>=1", "--with", "extra", "notes", "--flag"),
        "run": uv.entry() | {"command": "uv", "args": ["tool", "run", "notes@latest", "--flag"]},
    }
    proxy = host.serve(servers)

    for process in describe_each(proxy, servers).values():
        assert (process.parent, process.args) == (proxy.process.pid, ["--flag"])
