"""Gives an application user-wide servers and a project's overrides of them, each in the application's own way.

| Server | Era    | User-wide                      | In the project     |
|--------|--------|--------------------------------|--------------------|
| `db`   | legacy | `DATABASE=production`          | `DATABASE=scratch` |
| `logs` | legacy | one list of arguments          | another            |
| `docs` | modern | a folder of its own, if it can |                    |
| `idle` | legacy | never called                   |                    |
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients.real import witness_server
from clients.real.applications import (
    CLAUDE_CODE,
    CODEX,
    COPILOT_CLI,
    GEMINI_CLI,
    OPENCODE,
    PATIENCE_SECONDS,
    Application,
    Launch,
    Setting,
)
from clients.real.model_apis import Json

CALLED, IDLE = ["db", "logs", "docs"], "idle"
PASSWORD = "pa$$w0rd$-$"
SET, UNSET = "SHOP_REGION", "NEVER_SET"
# Arguments that `attach` might take for its own, or lose.
AWKWARD = ["--", "--config", "--share", "", "two words", "~", PASSWORD]


@dataclass(frozen=True)
class Dialect:
    """`reference` is how a value names a variable. One that `merges` lets a project give only the keys it changes."""

    user_file: str
    project_file: str
    table: str
    reference: str
    merges: bool
    common: Json = field(default_factory=dict)


DIALECTS = {
    CLAUDE_CODE: Dialect(".claude.json", ".mcp.json", "mcpServers", "${%s}", False, {"alwaysLoad": True}),
    CODEX: Dialect(
        ".codex/config.toml",
        ".codex/config.toml",
        "mcp_servers",
        # Codex leaves this as it is, and passes on what `env_vars` names.
        "${%s}",
        True,
        {
            "default_tools_approval_mode": "approve",
            "env_vars": [SET, UNSET],
            "required": True,
            "startup_timeout_sec": PATIENCE_SECONDS,
        },
    ),
    GEMINI_CLI: Dialect(".gemini/settings.json", ".gemini/settings.json", "mcpServers", "$%s", False),
    OPENCODE: Dialect(".config/opencode/opencode.json", "opencode.json", "mcp", "{env:%s}", False, {"type": "local"}),
    COPILOT_CLI: Dialect(".copilot/mcp-config.json", ".mcp.json", "mcpServers", "${%s}", False, {"tools": ["*"]}),
}


def configure(application: Application, home: Path, project: Path, journal: Path, model_url: str) -> Launch:
    dialect = DIALECTS[application]
    user_file, project_file = home / dialect.user_file, project / dialect.project_file
    references = {"REGION": dialect.reference % SET, "MISSING": dialect.reference % UNSET}

    def command(name: str, *more: str) -> list[str]:
        era = "modern" if name == "docs" else "legacy"
        return [sys.executable, witness_server.__file__, str(journal), name, era, *more]

    def entry(name: str, database: str = "production", level: str = "--quiet") -> Json:
        argv = command(name, level, *AWKWARD, *references.values())
        env = {"DATABASE": database, "PASSWORD": PASSWORD, **references}
        if application == OPENCODE:
            return {"command": argv, "environment": env, **dialect.common}
        return {"command": argv[0], "args": argv[1:], "env": env, **dialect.common}

    def override(name: str, **changes: str) -> Json:
        changed = entry(name, **changes)
        return {dialect.table: {name: difference(changed, entry(name)) if dialect.merges else changed}}

    launch = application.prepare(Setting(home, model_url, [], command(IDLE), patient=True, name=IDLE))
    (home / "manuals").mkdir()
    docs = entry("docs") | {"cwd": str(home / "manuals")}
    add(user_file, {dialect.table: {"db": entry("db"), "logs": entry("logs"), "docs": docs}})
    add(project_file, override("logs", level="--verbose"))
    if application == CLAUDE_CODE:
        # It keeps a user's own entries for a project here, and uses them in the project's worktrees too.
        add(user_file, {"projects": {str(project): override("db", database="scratch")}})
        add(home / ".claude/settings.json", {"permissions": {"allow": [f"mcp__{name}" for name in CALLED]}})
    else:
        add(project_file, override("db", database="scratch"))
    if application == CODEX:
        add(user_file, {"projects": {str(project): {"trust_level": "trusted"}}})
    if application == COPILOT_CLI:
        launch.argv.append("--allow-all-mcp-server-instructions")
        launch.env["GITHUB_COPILOT_PROMPT_MODE_WORKSPACE_MCP"] = "true"
    return launch


def difference(changed: Json, base: Json) -> Json:
    unequal = {key: value for key, value in changed.items() if value != base[key]}
    return {key: difference(value, base[key]) if isinstance(value, dict) else value for key, value in unequal.items()}


def add(path: Path, content: Json) -> None:
    """Adds keys to a JSON or TOML file, at any depth."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = path.read_text() if path.exists() else ""
    if path.suffix == ".toml":
        path.write_text(text + "".join(dotted_keys(content)))
    else:
        path.write_text(json.dumps(merged(json.loads(text or "{}"), content), indent=2))


def merged(base: Json, more: Json) -> Json:
    return base | {key: merged(base[key], value) if key in base else value for key, value in more.items()}


def dotted_keys(table: Json, prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{json.dumps(key)}.")
        else:
            yield f"{prefix}{json.dumps(key)} = {json.dumps(value)}\n"
