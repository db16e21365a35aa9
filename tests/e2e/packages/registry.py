"""An npm registry and a Python index on loopback, for the real `npm` and `uv`."""

import base64
import functools
import gzip
import hashlib
import io
import json
import re
import tarfile
import threading
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from rig import TOOLS, serving

# What `install` has fetched.
WHEELS = TOOLS / "wheels"
# This has `npx` and `uvx`, and none of the servers that are installed beside the tests.
LAUNCHERS_PATH = f"{TOOLS}/conda/bin:{TOOLS}/python/bin:/usr/bin:/bin"
# As on the public registries. Without it, a launcher would ask again for all that it has cached.
CACHE_CONTROL = "public, max-age=300"


@dataclass
class NpmRelease:
    manifest: dict[str, Any]
    tarball: Callable[[], bytes]


class Registry:
    """The registry is at `/npm/`, and the index at `/simple/`."""

    def __init__(self) -> None:
        self.origin = ""
        self.npm_releases: dict[str, dict[str, NpmRelease]] = defaultdict(dict)
        self.wheels: dict[str, Callable[[], bytes]] = {}
        # The path of each request so far.
        self.requests: list[str] = []
        # While this is clear, requests for tarballs and wheels wait.
        self.downloads_go_on = threading.Event()
        self.downloads_go_on.set()
        self.fails_next_request = False
        self.listening = ExitStack()

    @property
    def npm_settings(self) -> dict[str, str]:
        off = {"npm_config_audit": "false", "npm_config_update_notifier": "false", "npm_config_fetch_retries": "0"}
        return {"npm_config_registry": f"{self.origin}/npm/", **off}

    @property
    def uv_settings(self) -> dict[str, str]:
        python = {"UV_PYTHON": "/usr/bin/python3", "UV_PYTHON_DOWNLOADS": "never"}
        return {"UV_DEFAULT_INDEX": f"{self.origin}/simple/", "UV_HTTP_RETRIES": "0", **python}

    def write_settings(self, home: Path) -> None:
        """Makes it the registry of the user with this home folder, so that her entries needn't name it."""
        npm = {name.removeprefix("npm_config_").replace("_", "-"): it for name, it in self.npm_settings.items()}
        (home / ".npmrc").write_text("".join(f"{name}={value}\n" for name, value in npm.items()))
        (home / ".config/uv").mkdir(parents=True)
        uv = f'python-downloads = "never"\n[[index]]\nurl = "{self.origin}/simple/"\ndefault = true\n'
        (home / ".config/uv/uv.toml").write_text(uv)

    def offer_node_modules(self, project: Path) -> None:
        """Offers the packages that npm has installed in a project."""
        for folder in filter(None, json.loads((project / "package-lock.json").read_text())["packages"]):
            if (project / folder).exists():
                manifest = json.loads((project / folder / "package.json").read_text())
                release = NpmRelease(manifest, functools.partial(_tarball_of, project / folder))
                self.npm_releases[manifest["name"]][manifest["version"]] = release

    def offer_wheels(self, folder: Path) -> None:
        self.wheels |= {wheel.name: wheel.read_bytes for wheel in folder.glob("*.whl")}

    def go_down(self) -> None:
        """From now on, connections are refused."""
        self.downloads_go_on.set()
        self.listening.close()

    def answer(self, path: str) -> tuple[bytes, str] | None:
        """The body and its type."""
        self.requests.append(path)
        match path.strip("/").split("/", 1):
            case ["npm", name] if name in self.npm_releases:
                return self._npm_versions(name), "application/json"
            case ["tarballs", file]:
                self.downloads_go_on.wait()
                name, version = file.removesuffix(".tgz").rsplit("/", 1)
                return self.npm_releases[name][version].tarball(), "application/octet-stream"
            case ["simple", name] if links := self._wheel_links(name):
                return links, "text/html"
            case ["wheels", file] if file in self.wheels:
                self.downloads_go_on.wait()
                return self.wheels[file](), "application/octet-stream"
        return None

    def _npm_versions(self, name: str) -> bytes:
        versions = {}
        for version, release in self.npm_releases[name].items():
            digest = base64.b64encode(hashlib.sha512(release.tarball()).digest()).decode()
            dist = {"tarball": f"{self.origin}/tarballs/{name}/{version}.tgz", "integrity": f"sha512-{digest}"}
            versions[version] = release.manifest | {"dist": dist}
        latest = max(versions, key=lambda version: [int(it) for it in re.findall(r"\d+", version)])
        return json.dumps({"name": name, "dist-tags": {"latest": latest}, "versions": versions}).encode()

    def _wheel_links(self, name: str) -> bytes:
        wheels = [it for it in self.wheels if re.sub(r"[_.]+", "-", it.split("-")[0]).lower() == name]
        return "".join(f'<a href="/wheels/{wheel}">{wheel}</a>\n' for wheel in wheels).encode()


@functools.cache
def _tarball_of(folder: Path) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.add(folder, "package", filter=lambda it: None if it.name == "package/node_modules" else it)
    # Two threads may pack one folder at once, and both must match the digest that npm was given.
    return gzip.compress(packed.getvalue(), compresslevel=1, mtime=0)


@contextmanager
def new_registry() -> Iterator[Registry]:
    """It has no packages yet."""
    registry = Registry()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if registry.fails_next_request:
                registry.fails_next_request = False
                self.send_error(503)
                return
            answer = registry.answer(urllib.parse.unquote(self.path))
            if not answer:
                # This is no error: npm also asks for optional packages.
                self.send_response(404)
                self.end_headers()
                return
            body, kind = answer
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", CACHE_CONTROL)
            # uv hangs up once it has read a wheel's metadata.
            with suppress(ConnectionError):
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

        do_HEAD = do_GET

        def log_request(self, *_: Any) -> None:
            """Only errors are worth a line."""

    registry.origin = registry.listening.enter_context(serving(Handler))
    try:
        yield registry
    finally:
        registry.go_down()
