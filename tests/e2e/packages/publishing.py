"""Publishes tiny made-up MCP servers to a `Registry`, as npm packages and as wheels.

A server NAME depends on any version of a library NAME_core. It has two tools: `describe`, which tells how it was
started, and one that is named after its version.
"""

import io
import json
import tarfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from packages.registry import NpmRelease, Registry

# What a release does as it is loaded.
Fault = Literal["crashes", "hangs"] | None

NODE_FAULTS: dict[Fault, str] = {
    None: "",
    "crashes": "throw new Error('a broken release');",
    "hangs": "Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);",
}
NODE_SERVER = """
const library = require(`${NAME}_core`);
const results = {
  initialize: ({ protocolVersion }) => (
    { protocolVersion, capabilities: { tools: {} }, serverInfo: { name: NAME, version: "from-handshake" } }
  ),
  "tools/list": () => ({ tools: TOOLS.map((name) => ({ name, inputSchema: { type: "object" } })) }),
  "tools/call": () => {
    const { argv, env, pid, ppid } = process;
    const facts = { version: VERSION, library, file: __filename, args: argv.slice(2), env, pid, parent: ppid };
    return { content: [{ type: "text", text: JSON.stringify(facts) }] };
  },
};
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id === undefined) return;
  const reply = results[method] ? { result: results[method](params) } : { error: { code: -32601, message: method } };
  console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
});
"""

PYTHON_FAULTS: dict[Fault, str] = {
    None: "",
    "crashes": "raise ImportError('a broken release')",
    "hangs": "import signal; signal.pause()",
}
PYTHON_SERVER = """
import json, os, sys
library = __import__(f"{NAME}_core").VERSION

def answer(method, params):
    if method == "initialize":
        info = {"name": NAME, "version": "from-handshake"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    if method == "tools/call":
        facts = {"version": VERSION, "library": library, "file": __file__, "args": sys.argv[1:]}
        facts |= {"env": dict(os.environ), "pid": os.getpid(), "parent": os.getppid()}
        return {"content": [{"type": "text", "text": json.dumps(facts)}]}

def main():
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params"))
            reply = {"result": result} if result else {"error": {"code": -32601, "message": request["method"]}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def tools_of(version: str) -> list[str]:
    return ["describe", f"new_in_{version.replace('.', '_')}"]


def constants(name: str, version: str) -> str:
    """These statements are both JavaScript and Python."""
    return f"NAME = {name!r}; VERSION = {version!r}; TOOLS = {tools_of(version)!r};"


class Publisher(ABC):
    launcher: list[str]

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def entry(self, *args: str, **keys: Any) -> dict[str, Any]:
        """A server's entry that gives these arguments to the launcher."""
        command, *flags = self.launcher
        return {"command": command, "args": [*flags, *args], **keys, "env": self.settings() | keys.get("env", {})}

    def first_release(self, *names: str) -> None:
        for name in names:
            self.library(name, "1.0.0")
            self.server(name, "1.0.0")

    @abstractmethod
    def settings(self) -> dict[str, str]: ...

    @abstractmethod
    def server(self, name: str, version: str, fault: Fault = None) -> None: ...

    @abstractmethod
    def library(self, server: str, version: str, fault: Fault = None) -> None: ...


class NpmPublisher(Publisher):
    launcher = ["npx", "-y"]

    def settings(self) -> dict[str, str]:
        return self.registry.npm_settings

    def server(self, name: str, version: str, fault: Fault = None, postinstall: str | None = None) -> None:
        """`postinstall` is JavaScript that npm runs in the package's folder."""
        manifest = {"name": name, "version": version, "bin": {name: "index.js"}, "dependencies": {f"{name}_core": "*"}}
        files = {"index.js": f"#!/usr/bin/env node\n{constants(name, version)}\n{NODE_FAULTS[fault]}\n{NODE_SERVER}"}
        if postinstall:
            manifest["scripts"], files["postinstall.js"] = {"postinstall": "node postinstall.js"}, postinstall
        self._publish(manifest, files)

    def library(self, server: str, version: str, fault: Fault = None) -> None:
        code = f"{NODE_FAULTS[fault]}\nmodule.exports = {version!r};"
        self._publish({"name": f"{server}_core", "version": version}, {"index.js": code})

    def _publish(self, manifest: dict[str, Any], files: Mapping[str, str]) -> None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for path, text in {"package.json": json.dumps(manifest), **files}.items():
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
        self.registry.npm_releases[manifest["name"]][manifest["version"]] = NpmRelease(manifest, packed.getvalue)


class PythonPublisher(Publisher):
    launcher = ["uvx"]

    def settings(self) -> dict[str, str]:
        return self.registry.uv_settings

    def server(self, name: str, version: str, fault: Fault = None) -> None:
        code = f"{constants(name, version)}\n{PYTHON_FAULTS[fault]}\n{PYTHON_SERVER}"
        self._publish(name, version, code, f"Requires-Dist: {name}_core\n", f"{name} = {name}:main\n")

    def library(self, server: str, version: str, fault: Fault = None) -> None:
        self._publish(f"{server}_core", version, f"{PYTHON_FAULTS[fault]}\nVERSION = {version!r}\n")

    def _publish(self, name: str, version: str, code: str, requirements: str = "", programs: str = "") -> None:
        info = f"{name}-{version}.dist-info"
        files = {
            f"{name}.py": code,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{programs}",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
        self.registry.wheels[f"{name}-{version}-py3-none-any.whl"] = packed.getvalue
