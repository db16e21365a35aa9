"""Servers of `npx` and `uvx` entries, installed and run in the sandbox, under a proxy that isn't root."""

import ctypes
import json
import os
import pwd
import re
import shutil
import subprocess
import tempfile
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from packages.publishing import NpmPublisher
from packages.registry import WHEELS, Registry, new_registry
from rig import BINARY, E2E, TOOLS, Proxy, Rig
from sdk.clients import text_of

TENANTS = ["acme", "globex"]
# Both tenants have a user, and she a thread, of these names.
USER, THREAD = "ada", "plans"
CACHE_VARIABLES = {"npx": "npm_config_cache", "uvx": "UV_CACHE_DIR"}
MEMORY = "/dev/shm"
# The copy of Node.js would look for this file in the prefix that it was copied from.
NODE_SETTINGS = {"OPENSSL_CONF": os.devnull}
NOBODY = pwd.getpwnam("nobody")
UNPRIVILEGED: dict[str, Any] = {}
if os.geteuid() == 0:
    UNPRIVILEGED = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}


def has_landlock() -> bool:
    create_ruleset, ask_version = 444, 1
    return bool(ctypes.CDLL(None).syscall(create_ruleset, None, ctypes.c_size_t(0), ask_version) > 0)


pytestmark = pytest.mark.skipif(not has_landlock(), reason="this kernel has no Landlock")
either_runner = pytest.mark.parametrize("server", ["npx", "uvx"])


@dataclass
class Tenant:
    proxy: Proxy
    name: str
    user: str = USER

    @property
    def workspace(self) -> Path:
        return self.proxy.config.parent / f"workspaces/@{self.name}/{self.user}/{THREAD}"

    def attempt(self, server: str, tool: str, **arguments: Any) -> Any:
        headers = {"Authorization": f"Bearer key-of-{self.name}", "X-Mcp-User": self.user, "X-Mcp-Thread": THREAD}
        response = self.proxy.call(f"{server}__{tool}", arguments, headers=headers)
        assert "result" in response, response
        return response["result"]

    def call(self, server: str, tool: str, **arguments: Any) -> str:
        result = self.attempt(server, tool, **arguments)
        assert not result.get("isError"), text_of(result)
        return text_of(result)

    def read(self, server: str, path: Path) -> str:
        return self.call(server, "read_text_file", path=str(path))

    def write(self, server: str, path: Path, content: str) -> None:
        self.call(server, "write_file", path=str(path), content=content)

    def assert_denied(self, server: str, tool: str, path: Path, **arguments: str) -> None:
        """It is the kernel that refuses, not the server or the proxy."""
        result = self.attempt(server, tool, path=str(path), **arguments)
        assert result.get("isError") and "permission denied" in text_of(result).lower(), (path, result)

    def environment_file(self, server: str) -> Path:
        """That of this tenant's process, which it starts if need be."""
        self.write(server, self.workspace / "started", "")
        [session] = self.proxy.admin("GET", f"/sessions?server={server}&tenant={self.name}&user={self.user}")
        return Path(f"/proc/{session['pid']}/environ")

    def variable(self, server: str, name: str) -> Path:
        variables = self.environment_file(server).read_text().split("\0")
        [value] = [it.removeprefix(f"{name}=") for it in variables if it.startswith(f"{name}=")]
        return Path(value)

    def installed_programs(self, server: str) -> Path:
        """The first folder on its process's `PATH`."""
        return Path(str(self.variable(server, "PATH")).split(":")[0])


@contextmanager
def proxys_folder(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder of the proxy's user. Those of pytest are closed to others."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        if UNPRIVILEGED:
            os.chown(name, NOBODY.pw_uid, NOBODY.pw_gid)
        yield Path(name)


def memory() -> str | None:
    """A place in memory for installed programs, if there is one. A disk is slow to remove 20,000 files."""
    usable = os.path.isdir(MEMORY) and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC
    return MEMORY if usable and shutil.disk_usage(MEMORY).free > 2**31 else None


@pytest.fixture(scope="module")
def programs() -> Iterator[Path]:
    """A prefix with the proxy, Node.js and uv in it, since another user may not be able to enter the checkout."""
    conda = TOOLS / "conda"
    libraries = re.findall(
        r"=> (\S+/bin/\.\./lib/\S+)", subprocess.check_output(["ldd", conda / "bin/node"], text=True)
    )
    with proxys_folder(memory()) as prefix:
        shutil.copytree(conda / "lib/node_modules/npm", prefix / "lib/node_modules/npm")
        for library in libraries:
            shutil.copy(library, prefix / "lib")
        (prefix / "bin").mkdir()
        shutil.copy(BINARY, prefix / "bin/mcp-sidecar")
        for program in ("conda/bin/node", "conda/bin/npx", "python/bin/uv", "python/bin/uvx"):
            shutil.copy(TOOLS / program, prefix / "bin", follow_symlinks=False)
        subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
        yield prefix


@pytest.fixture(scope="module")
def folder() -> Iterator[Path]:
    with proxys_folder(memory()) as folder:
        yield folder


@pytest.fixture(scope="module")
def registry() -> Iterator[Registry]:
    with new_registry() as registry:
        registry.offer_node_modules(E2E)
        registry.offer_wheels(WHEELS)
        yield registry


def servers(registry: Registry, script: Path) -> dict[str, Any]:
    npm, uv = registry.npm_settings | NODE_SETTINGS, registry.uv_settings
    files = {"command": "uvx", "args": ["--from", "mcp", "python", str(script)], "env": uv}
    return {
        # The server itself allows every folder. It makes a file only where it may list the nearest one named here.
        "npx": {
            "command": "npx",
            "args": ["-y", "@modelcontextprotocol/server-filesystem", "${workspace}", "/"],
            "env": npm,
            "sandbox": True,
        },
        "git": {"command": "uvx", "args": ["mcp-server-git"], "env": uv, "sandbox": True},
        "uvx": files | {"sandbox": {"read": [str(script)], "network": [urllib.parse.urlsplit(registry.origin).port]}},
        # Shows that the files' modes alone would keep no server out.
        "unconfined": files | {"sandbox": False},
    }


@contextmanager
def unprivileged_proxy(programs: Path, folder: Path, servers: dict[str, Any]) -> Iterator[Proxy]:
    rig = Rig(folder)
    sidecar = {
        "auth": {"keys": [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in TENANTS]},
        "workspaces": {"root": str(folder / "workspaces")},
        "discoveryWait": "60s",
    }
    with proxys_folder(memory()) as temp:
        env = {"PATH": f"{programs}/bin:/usr/bin:/bin", "HOME": str(temp / "home"), "TMPDIR": str(temp)}
        config = {"mcpServers": servers, "sidecar": sidecar}
        try:
            proxy = rig.proxy(config, inherited=env, executable=programs / "bin/mcp-sidecar", **UNPRIVILEGED)
            assert "\nUid:\t0\t" not in Path(f"/proc/{proxy.process.pid}/status").read_text()
            yield proxy
        finally:
            rig.close()
            print((folder / "proxy.log").read_text())


@pytest.fixture(scope="module")
def proxy(programs: Path, folder: Path, registry: Registry) -> Iterator[Proxy]:
    """One proxy for all the tests of real servers, since it installs each from nothing."""
    script = Path(shutil.copy(E2E / "servers/files_server.py", folder))
    with unprivileged_proxy(programs, folder, servers(registry, script)) as proxy:
        yield proxy


@pytest.fixture
def acme(proxy: Proxy) -> Tenant:
    return Tenant(proxy, "acme")


@pytest.fixture
def globex(proxy: Proxy) -> Tenant:
    return Tenant(proxy, "globex")


@either_runner
def test_a_server_writes_its_own_workspace_and_reaches_no_other(acme: Tenant, globex: Tenant, server: str) -> None:
    for tenant in (acme, globex):
        tenant.write(server, tenant.workspace / server, f"written at {tenant.name}")

    for tenant, other in ((acme, globex), (globex, acme)):
        assert tenant.read(server, tenant.workspace / server) == f"written at {tenant.name}"
        tenant.assert_denied(server, "read_text_file", other.workspace / server)
        tenant.assert_denied(server, "write_file", other.workspace / server, content="lost")
    assert acme.read("unconfined", globex.workspace / server) == "written at globex"


@either_runner
def test_a_server_cannot_reach_the_config_or_the_state(proxy: Proxy, folder: Path, acme: Tenant, server: str) -> None:
    assert "key-of-globex" in acme.read("unconfined", proxy.config)
    state = [it for it in (folder / "proxy-state").iterdir() if it.is_file()]
    assert state

    for path in (proxy.config, *state):
        acme.assert_denied(server, "read_text_file", path)
        acme.assert_denied(server, "write_file", path, content="")


@pytest.mark.parametrize("server", ["npx", "uvx", "unconfined"])
def test_no_server_can_read_the_proxys_environment(proxy: Proxy, acme: Tenant, server: str) -> None:
    acme.assert_denied(server, "read_text_file", Path(f"/proc/{proxy.process.pid}/environ"))


@either_runner
def test_a_server_cannot_read_another_tenants_environment(acme: Tenant, globex: Tenant, server: str) -> None:
    acme.assert_denied(server, "read_text_file", globex.environment_file(server))


@either_runner
def test_tenants_share_no_cache_home_or_temp_folder(acme: Tenant, globex: Tenant, server: str) -> None:
    assert acme.variable(server, "XDG_CACHE_HOME") != globex.variable(server, "XDG_CACHE_HOME")
    for name in (CACHE_VARIABLES[server], "HOME", "TMPDIR"):
        ours, theirs = acme.variable(server, name), globex.variable(server, name)
        acme.write("unconfined", theirs / "mark", "")
        globex.write(server, theirs / "mark", "theirs")
        assert not (ours / "mark").exists(), name
        acme.assert_denied(server, "read_text_file", theirs / "mark")
        acme.assert_denied(server, "write_file", theirs / "mark", content="poisoned")


@either_runner
def test_a_new_users_first_call_asks_the_registry_for_nothing(
    proxy: Proxy, registry: Registry, acme: Tenant, server: str
) -> None:
    # Once each server has answered, no install is under way.
    for name in ("npx", "uvx", "unconfined"):
        acme.write(name, acme.workspace / "started", "")
    acme.attempt("git", "git_status", repo_path=str(acme.workspace))
    requests = list(registry.requests)
    assert requests

    newcomer = Tenant(proxy, "globex", user=f"new-to-{server}")
    newcomer.write(server, newcomer.workspace / "first", "")

    assert registry.requests == requests
    assert not list(newcomer.variable(server, CACHE_VARIABLES[server]).rglob("*"))


@either_runner
def test_tenants_run_one_tree_and_cannot_change_it(folder: Path, acme: Tenant, globex: Tenant, server: str) -> None:
    programs = acme.installed_programs(server)
    assert programs == globex.installed_programs(server)
    shelf = next(it for it in programs.parents if it.parent == folder / "proxy-state/installs")
    program = (programs / {"npx": "mcp-server-filesystem", "uvx": "mcp"}[server]).resolve()
    code = acme.read(server, program)

    for path in (program, programs / "planted", shelf / "latest.json", shelf / "trees/planted"):
        acme.assert_denied(server, "write_file", path, content="poisoned")

    assert globex.read(server, program) == code
    acme.write("unconfined", programs / "planted", "")


def test_an_install_script_gets_no_file_or_value_that_it_does_not_need(programs: Path) -> None:
    with proxys_folder() as folder, new_registry() as registry:
        config, state = folder / "proxy.json", folder / "proxy-state"
        script = f"""
            const fs = require("fs");
            const attempt = (read) => {{ try {{ return String(read()); }} catch (error) {{ return error.code; }} }};
            const config = attempt(() => fs.readFileSync("{config}")), state = attempt(() => fs.readdirSync("{state}"));
            fs.writeFileSync("seen.json", JSON.stringify({{ config, state, env: process.env }}));
        """
        publisher = NpmPublisher(registry)
        publisher.library("notes", "1.0.0")
        publisher.server("notes", "1.0.0", postinstall=script)
        env = NODE_SETTINGS | {"NOTES_TOKEN": "token-of-the-entry", "NOTES_USER": "${caller:user}"}
        entries = {
            name: publisher.entry("notes", "${caller:user}", env=env, sandbox=name == "confined")
            for name in ("confined", "unconfined")
        }
        with unprivileged_proxy(programs, folder, entries) as proxy:
            caller = Tenant(proxy, "acme", user="name-of-the-caller")
            servers = {name: json.loads(caller.call(name, "describe")) for name in entries}
        seen = {name: json.loads(Path(it["file"]).with_name("seen.json").read_text()) for name, it in servers.items()}

    assert "key-of-acme" in seen["unconfined"]["config"] and "installs" in seen["unconfined"]["state"]
    assert (seen["confined"]["config"], seen["confined"]["state"]) == ("EACCES", "EACCES")
    assert seen["confined"]["env"]["npm_config_registry"] == f"{registry.origin}/npm/"
    for value in ("token-of-the-entry", caller.user):
        assert value in servers["confined"]["env"].values()
        assert value not in json.dumps(seen["confined"])


def test_a_server_with_no_network_is_installed_and_then_has_none(programs: Path) -> None:
    with proxys_folder() as folder, new_registry() as registry:
        publisher = NpmPublisher(registry)
        publisher.first_release("notes")
        entry = publisher.entry("notes", env=NODE_SETTINGS, sandbox={"network": False})
        # The launcher shows that this sandbox can't reach the registry.
        entries = {"installed": entry, "launched": entry | {"install": False}}
        with unprivileged_proxy(programs, folder, entries) as proxy:
            acme = Tenant(proxy, "acme")
            server = json.loads(acme.call("installed", "describe"))
            assert server["version"] == "1.0.0"
            assert "\nSeccomp:\t2\n" in Path(f"/proc/{server['pid']}/status").read_text()
            assert acme.attempt("launched", "describe")["isError"]


def test_the_git_server_commits_in_its_own_workspace_only(acme: Tenant, globex: Tenant) -> None:
    repo = acme.workspace / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True, cwd="/", env={"PATH": os.defpath}, **UNPRIVILEGED)
    acme.write("npx", repo / "note.txt", "a note")

    acme.call("git", "git_add", repo_path=str(repo), files=["note.txt"])
    acme.call("git", "git_commit", repo_path=str(repo), message="Add a note")
    assert "Add a note" in acme.call("git", "git_log", repo_path=str(repo))

    refused = globex.attempt("git", "git_log", repo_path=str(repo))
    assert refused["isError"] and "mcp-sidecar/error" not in refused.get("_meta", {}), refused
