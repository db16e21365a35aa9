"""Servers that real `npx` and `uvx` install and run in the sandbox, under a proxy that isn't root."""

import ctypes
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

from registry import Registry
from rig import BINARY, HERE, TOOLS, Proxy, Rig, serving
from sdk_clients import text_of

TENANTS = ["acme", "globex"]
# Both tenants have a user, and she a thread, of these names.
USER, THREAD = "ada", "plans"
CACHE_VARIABLES = {"npx": "npm_config_cache", "uvx": "UV_CACHE_DIR"}
MEMORY = "/dev/shm"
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

    @property
    def workspace(self) -> Path:
        return self.proxy.config.parent / f"workspaces/@{self.name}/{USER}/{THREAD}"

    def attempt(self, server: str, tool: str, **arguments: Any) -> Any:
        headers = {"Authorization": f"Bearer key-of-{self.name}", "X-Mcp-User": USER, "X-Mcp-Thread": THREAD}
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
        sessions = self.proxy.admin("GET", "/sessions")
        [pid] = [it["pid"] for it in sessions if (it["server"], it.get("tenant")) == (server, self.name)]
        return Path(f"/proc/{pid}/environ")

    def variable(self, server: str, name: str) -> Path:
        variables = self.environment_file(server).read_text().split("\0")
        [value] = [it.removeprefix(f"{name}=") for it in variables if it.startswith(f"{name}=")]
        return Path(value)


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
    with proxys_folder() as folder:
        yield folder


def servers(registry: str, script: Path) -> dict[str, Any]:
    npm = {
        "npm_config_registry": f"{registry}/npm/",
        "npm_config_audit": "false",
        "npm_config_update_notifier": "false",
        # The copy of Node.js would look for this file in the prefix that it was copied from.
        "OPENSSL_CONF": os.devnull,
    }
    uv = {"UV_DEFAULT_INDEX": f"{registry}/simple/", "UV_PYTHON": "/usr/bin/python3", "UV_PYTHON_DOWNLOADS": "never"}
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
        "uvx": files | {"sandbox": {"read": [str(script)], "network": [urllib.parse.urlsplit(registry).port]}},
        # Shows that the files' modes alone would keep no server out.
        "unconfined": files | {"sandbox": False},
    }


@pytest.fixture(scope="module")
def proxy(programs: Path, folder: Path) -> Iterator[Proxy]:
    """One proxy for all the tests, since each tenant installs each server from nothing."""
    rig, script = Rig(folder), Path(shutil.copy(HERE / "files_server.py", folder))
    sidecar = {
        "auth": {"keys": [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in TENANTS]},
        "workspaces": {"root": str(folder / "workspaces")},
        "discoveryWait": "60s",
    }
    with serving(Registry) as registry, proxys_folder(memory()) as temp:
        env = {"PATH": f"{programs}/bin:/usr/bin:/bin", "HOME": str(temp / "home"), "TMPDIR": str(temp)}
        config = {"mcpServers": servers(registry, script), "sidecar": sidecar}
        try:
            proxy = rig.proxy(config, inherited=env, executable=programs / "bin/mcp-sidecar", **UNPRIVILEGED)
            assert "\nUid:\t0\t" not in Path(f"/proc/{proxy.process.pid}/status").read_text()
            yield proxy
        finally:
            rig.close()
            print((folder / "proxy.log").read_text())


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
    for tenant in (acme, globex):
        installed = list(tenant.variable(server, CACHE_VARIABLES[server]).rglob("*mcp*"))
        assert installed

    assert acme.variable(server, "XDG_CACHE_HOME") != globex.variable(server, "XDG_CACHE_HOME")
    for name in (CACHE_VARIABLES[server], "HOME", "TMPDIR"):
        ours, theirs = acme.variable(server, name), globex.variable(server, name)
        acme.write("unconfined", theirs / "mark", "")
        globex.write(server, theirs / "mark", "theirs")
        assert not (ours / "mark").exists(), name
        acme.assert_denied(server, "read_text_file", theirs / "mark")
        acme.assert_denied(server, "write_file", theirs / "mark", content="poisoned")


def test_the_git_server_commits_in_its_own_workspace_only(acme: Tenant, globex: Tenant) -> None:
    repo = acme.workspace / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True, cwd="/", env={"PATH": os.defpath}, **UNPRIVILEGED)
    acme.write("npx", repo / "note.txt", "a note")

    acme.call("git", "git_add", repo_path=str(repo), files=["note.txt"])
    acme.call("git", "git_commit", repo_path=str(repo), message="Add a note")
    assert "Add a note" in acme.call("git", "git_log", repo_path=str(repo))

    refused = globex.attempt("git", "git_log", repo_path=str(repo))
    assert refused["isError"] and "mcp-sidecar/error" not in refused.get("_meta", {}), refused
