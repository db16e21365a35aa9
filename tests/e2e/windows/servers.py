"""Ten published MCP servers that need no network and no key, and a harmless call for each."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rig import TOOLS

INSTALLED = TOOLS / "windows"
NODE, NPM, UV = (str(TOOLS / path) for path in ["conda/bin/node", "conda/bin/npm", "python/bin/uv"])


@dataclass(frozen=True)
class Server:
    name: str
    command: Sequence[str]
    tool: str
    arguments: Mapping[str, Any]
    # The reply must contain this. `{project}` stands for the name of the window's folder.
    expected: str


def from_npm(name: str, version: str) -> list[str]:
    """Installs one of the reference servers if need be, and returns the command that starts it."""
    package, folder = f"@modelcontextprotocol/{name}", INSTALLED / f"{name}-{version}"
    script = folder / "node_modules" / package / "dist/index.js"
    if not script.exists():
        npm = [NODE, NPM, "install", "--silent", "--ignore-scripts"]
        subprocess.run([*npm, "--prefix", folder, f"{package}@{version}"], check=True)
    return [NODE, str(script)]


def from_pypi(name: str, version: str, sdk: str = "2.4.1") -> list[str]:
    """Installs a server if need be, and returns the command that starts it. Each has its own `mcp`, as with `uvx`."""
    folder = INSTALLED / f"{name}-{version}"
    program = folder / "bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        install = [UV, "pip", "install", "-q", "--compile-bytecode", "--python", str(folder)]
        subprocess.run([*install, f"{name}=={version}", f"mcp=={sdk}"], check=True)
    return [str(program)]


def install_servers() -> list[Server]:
    files = from_npm("server-filesystem", "2026.8.31")
    memory = from_npm("server-memory", "2026.8.31")
    everything = from_npm("server-everything", "2026.8.31")
    thinking = from_npm("server-sequential-thinking", "2026.8.31")
    git = from_pypi("mcp-server-git", "2026.10.19")
    time = from_pypi("mcp-server-time", "2026.10.19")
    excel = from_pypi("excel-mcp-server", "2.2.2")
    editor = from_pypi("mcp-text-editor", "1.0.2", sdk="1.30.0")
    sqlite = from_pypi("mcp-server-sqlite", "2025.4.25", sdk="1.30.0")
    calculator = from_pypi("mcp-server-calculator", "0.2.1", sdk="1.30.0")
    first_line = {"files": [{"file_path": __file__, "ranges": [{"start": 1, "end": 1}]}]}
    thought = {"thought": "Begin.", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": False}
    return [
        Server("files", [*files, "."], "list_allowed_directories", {}, "{project}"),
        Server("git", git, "git_status", {"repo_path": "."}, "On branch {project}"),
        Server("time", time, "get_current_time", {"timezone": "UTC"}, "+00:00"),
        Server("memory", memory, "read_graph", {}, "entities"),
        Server("editor", editor, "get_text_file_contents", first_line, "Ten published MCP servers"),
        Server("everything", everything, "echo", {"message": "hello"}, "hello"),
        Server("sqlite", [*sqlite, "--db-path", "data.db"], "read_query", {"query": "SELECT 6 * 7"}, "42"),
        Server("excel", [*excel, "stdio", "--allow-dir", "."], "list_workbooks", {}, "{{}}"),
        Server("thinking", thinking, "sequentialthinking", thought, "thoughtNumber"),
        Server("calculator", calculator, "calculate", {"expression": "6 * 7"}, "42"),
    ]
