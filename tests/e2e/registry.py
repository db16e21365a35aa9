"""An npm registry and a Python index on loopback, which offer the packages that `install` fetched."""

import functools
import io
import json
import re
import tarfile
import urllib.parse
from http.server import BaseHTTPRequestHandler
from typing import Any

from rig import HERE, TOOLS

WHEELS = TOOLS / "wheels"
# Where npm put each package that the lock file names.
NPM_FOLDERS = [it for it in json.loads((HERE / "package-lock.json").read_text())["packages"] if it]


def npm_versions(name: str, origin: str) -> bytes | None:
    versions: dict[str, Any] = {}
    for folder in NPM_FOLDERS:
        if folder.endswith(f"node_modules/{name}") and (HERE / folder).exists():
            manifest = json.loads((HERE / folder / "package.json").read_text())
            versions[manifest["version"]] = manifest | {"dist": {"tarball": f"{origin}/tarballs/{folder}.tgz"}}
    return json.dumps({"name": name, "versions": versions}).encode() if versions else None


@functools.cache
def npm_tarball(folder: str) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        tar.add(HERE / folder, "package", filter=lambda it: None if it.name == "package/node_modules" else it)
    return packed.getvalue()


def wheel_links(name: str) -> bytes:
    wheels = [it.name for it in WHEELS.iterdir() if re.sub(r"[_.]+", "-", it.name.split("-")[0]).lower() == name]
    return "".join(f'<a href="/wheels/{wheel}">{wheel}</a>\n' for wheel in wheels).encode()


class Registry(BaseHTTPRequestHandler):
    """The registry is at `/npm/`, and the index at `/simple/`."""

    def do_GET(self) -> None:
        body, kind = None, "application/octet-stream"
        match urllib.parse.unquote(self.path).strip("/").split("/", 1):
            case ["npm", name]:
                body, kind = npm_versions(name, f"http://{self.headers['Host']}"), "application/json"
            case ["tarballs", file]:
                body = npm_tarball(file.removesuffix(".tgz"))
            case ["simple", name]:
                body, kind = wheel_links(name), "text/html"
            case ["wheels", file]:
                body = (WHEELS / file).read_bytes()
        if not body:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_request(self, *_: Any) -> None:
        """Only errors are worth a line."""
