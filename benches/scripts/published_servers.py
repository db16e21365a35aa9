"""Ten published MCP servers that need no network and no key, and a harmless call for each."""

import subprocess

from clients.windows.laptop import Server
from packages.registry import Registry
from rig import TOOLS

FETCHED = TOOLS / "windows"
NODE, NPM, PIP = (TOOLS / path for path in ["conda/bin/node", "conda/bin/npm", "python/bin/pip"])


def from_npm(registry: Registry, name: str, version: str) -> list[str]:
    """Fetches one of the reference servers if need be, offers it, and returns the command that people write."""
    package, folder = f"@modelcontextprotocol/{name}", FETCHED / f"{name}-{version}"
    if not (folder / "package-lock.json").exists():
        install = ["install", "--silent", "--ignore-scripts", "--prefix", str(folder)]
        subprocess.run([NODE, NPM, *install, f"{package}@{version}"], check=True)
    registry.offer_node_modules(folder)
    return ["npx", "-y", package]


def from_pypi(registry: Registry, name: str, version: str, needs_old_sdk: bool = False) -> list[str]:
    """Fetches a server if need be, offers it, and returns the command that people write."""
    folder = FETCHED / "wheels" / f"{name}-{version}"
    if not any(folder.glob("*.whl")):
        download = ["download", "-q", "--disable-pip-version-check", "--only-binary", ":all:", "--dest", str(folder)]
        sdk = "mcp==1.30.0" if needs_old_sdk else "mcp==2.4.1"
        subprocess.run([PIP, *download, f"{name}=={version}", sdk], check=True)
    registry.offer_wheels(folder)
    return ["uvx", "--with", "mcp<2", name] if needs_old_sdk else ["uvx", name]


def offer_servers(registry: Registry) -> list[Server]:
    files = from_npm(registry, "server-filesystem", "2026.8.31")
    memory = from_npm(registry, "server-memory", "2026.8.31")
    everything = from_npm(registry, "server-everything", "2026.8.31")
    thinking = from_npm(registry, "server-sequential-thinking", "2026.8.31")
    git = from_pypi(registry, "mcp-server-git", "2026.10.19")
    time = from_pypi(registry, "mcp-server-time", "2026.10.19")
    excel = from_pypi(registry, "excel-mcp-server", "2.2.2")
    editor = from_pypi(registry, "mcp-text-editor", "1.0.2", needs_old_sdk=True)
    sqlite = from_pypi(registry, "mcp-server-sqlite", "2025.4.25", needs_old_sdk=True)
    calculator = from_pypi(registry, "mcp-server-calculator", "0.2.1", needs_old_sdk=True)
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
