"""How to set up each application for headless turns, with one MCP server."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig import TOOLS

INSTALLED = Path(__file__).resolve().parent / "node_modules"
NODE = TOOLS / "conda/bin/node"
KEY = "dummy-key-for-tests"
PROMPT = "Use the tool."
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Setting:
    """`server` is a URL, or the command line that starts it. The application knows it by `name`.

    With no `projects`, the entry is in the user-wide config of every application.

    A rule of the application's own forbids the server's tool `denied`.

    Unless the server's tools are `approved` beforehand, Codex goes by their hints in asking for approval.

    Claude Code and Codex go on without a server that is slow to list its tools, unless they are made `patient`.
    """

    home: Path
    model_url: str
    projects: list[Path]
    server: str | list[str]
    patient: bool
    name: str = "sidecar"
    denied: str | None = None
    approved: bool = True

    def write(self, name: str | Path, content: str | dict[str, Any]) -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def entry(self, url_key: str = "url") -> dict[str, Any]:
        if isinstance(self.server, str):
            return {url_key: self.server}
        return {"command": self.server[0], "args": self.server[1:]}

    def by_transport(self, http: str, stdio: str) -> str:
        return http if isinstance(self.server, str) else stdio


@dataclass(frozen=True)
class Launch:
    argv: list[str | Path]
    env: dict[str, str]


@dataclass(frozen=True)
class Application:
    """`naming` is how it names a server's tool to the model."""

    name: str
    naming: str
    prepare: Callable[[Setting], Launch]

    def tool_name(self, tool: str, server: str = "sidecar") -> str:
        return self.naming.format(server=server, tool=tool)

    @property
    def prefix(self) -> str:
        """What it puts before the proxy's name for a tool."""
        return self.tool_name("")


def claude_code(setting: Setting) -> Launch:
    entry = {"type": setting.by_transport("http", "stdio"), "alwaysLoad": setting.patient, **setting.entry()}
    config = {"mcpServers": {setting.name: entry}}
    # A project's servers can be in its own file, or in the user's list of projects. Both places get used.
    match setting.projects:
        case []:
            setting.write(".claude.json", config)
        case [first, *others]:
            setting.write(first / ".mcp.json", config)
            if others:
                setting.write(".claude.json", {"projects": {str(first): {}, **{str(it): config for it in others}}})
    if setting.denied:
        setting.write(".claude/settings.json", {"permissions": {"deny": [f"mcp__{setting.name}__{setting.denied}"]}})
    env = {
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": setting.model_url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "false",
    }
    if setting.patient:
        env["MCP_CONNECT_TIMEOUT_MS"] = str(PATIENCE_SECONDS * 1000)
    program = INSTALLED / "@anthropic-ai/claude-code-linux-x64/claude"
    return Launch([program, "--print", PROMPT, "--allowedTools", f"mcp__{setting.name}"], env)


def codex(setting: Setting) -> Launch:
    entry = setting.entry()
    if setting.approved:
        entry["default_tools_approval_mode"] = "approve"
    if setting.patient:
        entry |= {"required": True, "startup_timeout_sec": PATIENCE_SECONDS}
    if setting.denied:
        entry["disabled_tools"] = [setting.denied]
    provider = {"name": "scripted", "base_url": f"{setting.model_url}/v1", "wire_api": "responses", "env_key": "KEY"}
    keys = {
        "analytics.enabled": False,
        "model": "scripted",
        "model_provider": "scripted",
        **{f"model_providers.scripted.{key}": value for key, value in provider.items()},
        **{f"mcp_servers.{setting.name}.{key}": value for key, value in entry.items()},
    }
    # These values are written the same in JSON and TOML.
    setting.write(".codex/config.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    program = INSTALLED / "@openai/codex/bin/codex.js"
    return Launch([NODE, program, "exec", "--skip-git-repo-check", PROMPT], {"KEY": KEY})


def gemini_cli(setting: Setting) -> Launch:
    entry = setting.entry("httpUrl")
    if setting.denied:
        entry["excludeTools"] = [setting.denied]
    settings = {
        "mcpServers": {setting.name: entry},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }
    setting.write(".gemini/settings.json", settings)
    env = {
        "GEMINI_API_KEY": KEY,
        "GEMINI_CLI_NO_RELAUNCH": "true",
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GOOGLE_GEMINI_BASE_URL": setting.model_url,
    }
    program = INSTALLED / "@google/gemini-cli/bundle/gemini.js"
    return Launch([NODE, program, "--model", "gemini-2.5-flash", "--yolo", "--prompt", PROMPT], env)


def opencode(setting: Setting) -> Launch:
    entry = {"type": setting.by_transport("remote", "local"), setting.by_transport("url", "command"): setting.server}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{setting.model_url}/v1", "apiKey": KEY},
        "models": {"scripted": {}},
    }
    config = {"model": "local/scripted", "provider": {"local": provider}, "mcp": {setting.name: entry}}
    if setting.denied:
        config["permission"] = {f"{setting.name}_{setting.denied}": "deny"}
    for folder in setting.projects or [Path(".config/opencode")]:
        setting.write(folder / "opencode.json", config)
    env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in ("AUTOUPDATE", "DEFAULT_PLUGINS", "MODELS_FETCH")}
    return Launch([INSTALLED / "opencode-linux-x64/bin/opencode", "run", PROMPT], env)


def copilot_cli(setting: Setting) -> Launch:
    entry = {"type": setting.by_transport("http", "local"), "tools": ["*"], **setting.entry()}
    setting.write(".copilot/mcp-config.json", {"mcpServers": {setting.name: entry}})
    env = {
        "COPILOT_MODEL": "gpt-4.1",
        "COPILOT_OFFLINE": "true",
        "COPILOT_PROVIDER_API_KEY": KEY,
        "COPILOT_PROVIDER_BASE_URL": f"{setting.model_url}/v1",
    }
    rules = [f"--deny-tool={setting.name}({setting.denied})"] if setting.denied else []
    program = INSTALLED / "@github/copilot-linux-x64/copilot"
    return Launch([program, "--allow-all-tools", *rules, "--prompt", PROMPT], env)


CLAUDE_CODE = Application("claude-code", "mcp__{server}__{tool}", claude_code)
CODEX = Application("codex", "mcp__{server}.{tool}", codex)
GEMINI_CLI = Application("gemini-cli", "mcp_{server}_{tool}", gemini_cli)
OPENCODE = Application("opencode", "{server}_{tool}", opencode)
COPILOT_CLI = Application("copilot-cli", "{server}-{tool}", copilot_cli)
ALL = [CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCODE, COPILOT_CLI]
