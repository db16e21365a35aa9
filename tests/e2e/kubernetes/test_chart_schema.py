"""What the chart accepts as `config`, compared with what `mcp-sidecar check` does."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import pytest

import chart_schema
from kubernetes.chart import contents, only, render
from rig import BINARY, ROOT

STDIO, REMOTE = {"command": "server"}, {"url": "https://docs.invalid/mcp"}
ENV = {"NUMBER": "7", "FLAG": "true", "WORD": "shared", "TIME": "5s"}


def check(folder: Path, config: Any) -> subprocess.CompletedProcess[str]:
    (folder / "proxy-config.json").write_text(json.dumps(config, sort_keys=True))
    argv = [str(BINARY), "check", "--json", "--config", "proxy-config.json"]
    return subprocess.run(argv, cwd=folder, env=ENV, capture_output=True, text=True, timeout=60)


def rendered(config: Any) -> Any:
    """The config as the pod gets it."""
    objects = render(values={"config": config})
    return json.loads(contents(only(objects, "ConfigMap"))["proxy-config.json"])


def refusal(config: Any) -> str:
    try:
        rendered(config)
    except AssertionError as error:
        assert re.search("don't meet the specifications|is given twice", str(error)), error
        return str(error)
    return ""


def settings(**keys: Any) -> Any:
    return {"mcpServers": {}, "sidecar": keys}


def entry(keys: Any) -> Any:
    return {"mcpServers": {"a": keys}}


def parse_jsonc(text: str) -> Any:
    string = r'("(?:[^"\\]|\\.)*")'
    bare = re.sub(rf"{string}|//[^\n]*|/\*.*?\*/", r"\1", text.removeprefix("\ufeff"), flags=re.DOTALL)
    return json.loads(re.sub(rf"{string}|,(?=\s*[\]}}])", r"\1", bare))


def test_the_generated_schema_is_current() -> None:
    assert chart_schema.VALUES_SCHEMA.read_text() == chart_schema.generate(), "run python3 scripts/chart_schema.py"


CLIENT_FILES = sorted((ROOT / "tests/dialects").rglob("*.json"))


@pytest.mark.parametrize("path", [*CLIENT_FILES, ROOT / "proxy-config.example.json"], ids=lambda it: it.parent.name)
def test_another_clients_file_reaches_the_proxy_with_the_same_servers(tmp_path: Path, path: Path) -> None:
    config = parse_jsonc(path.read_text())
    servers = [json.loads(check(tmp_path, it).stdout)["servers"] for it in (config, rendered(config))]
    assert servers[0] and servers[0] == servers[1]


def test_the_docs_examples_are_accepted() -> None:
    source = json.loads(chart_schema.SOURCE.read_text())
    setting_keys = source["properties"]["sidecar"]["properties"].keys() - {"listen", "opsListen"}
    configs = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for block in re.findall(r"```jsonc?\n(.*?)```", page.read_text(), re.DOTALL):
            try:
                example = parse_jsonc(f"{{{block}}}" if block.lstrip().startswith('"') else block)
            except json.JSONDecodeError:
                continue
            # Most examples are a part of a config, and some are of messages.
            match example:
                case {"mcpServers": _} | {"sidecar": _}:
                    configs.append(example)
                case {"url": _} | {"command": _}:
                    configs.append(entry(example))
                case dict() if example.keys() <= setting_keys:
                    configs.append(settings(**example))
                case dict() if all(isinstance(it, dict) and {"url", "command"} & it.keys() for it in example.values()):
                    configs.append({"mcpServers": example})
    assert len(configs) >= 15
    assert [message for message in map(refusal, configs) if message] == []


ACCEPTED: list[Any] = [
    {"mcpServers": {}, "profiles": {"a": {"servers": []}}},
    {
        "mcp_servers": {"a": STDIO},
        "SIDECAR": {"max_sessions": 9, "Queue-Timeout": "1 min", "per user": {"MAXCALLS": 2}},
    },
    {"servers": {"a": STDIO}, "inputs": [], "$schema": "x", "hooks": {"Stop": []}, "profiles": {"a": {"model": "m"}}},
    {"mcp": {"servers": {"a": REMOTE}}},
    {"a": STDIO, "auth": REMOTE},
    {"mcpServers": {"a": STDIO}, "sidecar": None, "sidecars": ["other"], "auth": {"type": "theirs"}},
    {"mcpServers": {"a": STDIO | {"argz": [], "warm": "lots"}}, "disabledMcpServers": ["a"]},
    {"mcpServers": {"a": {"argz": []}}, "sidecar": {"defaults": {"enabled": False}}},
    settings(maxSessions=" 9 ", workers="${NUMBER}", maxRequests="$NUMBER", maxStarting="{env:NUMBER}"),
    settings(maxConnections="1e3", maxMessageBytes=1e6, idempotency={"ttl": 1.5, "max_bytes": "2048.5"}),
    settings(
        adminMayRunCommands="TRUE", auth={"anonymous": "${FLAG}"}, tls=None, hooks=None, perUser={"maxCalls": None}
    ),
    settings(queueTimeout="1h 2m 3s 4ms", discoveryWait="2.5", drainTimeout="${TIME}"),
    settings(queueTimeout="2 minutes", discoveryWait="1.5h", drainTimeout=0),
    settings(
        auth={"keys": [{"KEY": 12345, "user": True}]}, profiles={"a": None, "b": {"rate-limit": {"per_second": 1}}}
    ),
    settings(auth={"jwt": {"issuer": "i", "audience": 7, "JWKS_URL": "https://idp.invalid"}}),
    settings(hooks=[REMOTE | {"on_error": "ALLOW", "headers": {"A": 1, "B": None}}]),
    settings(defaults={"call_timeout": 5, "isolation": "${WORD}", "sandbox": {"Max-Memory-Bytes": 1e9}}),
    entry(STDIO | {"args": [1, True], "env": {"A": 1.5, "B": None}, "cwd": None, "note": "x", "owner": {"team": "a"}}),
    entry(STDIO | {"Isolation": "Shared", "expose": ["TOOLS"], "prefix": False, "pin": "false", "warm": "0"}),
    entry(STDIO | {"sandbox": {"network": ["443"], "note": "x"}, "inheritEnv": "true", "type": "local"}),
    entry(STDIO | {"headers": [], "oauth": {"clientIdd": 1}, "tls": 5, "argz": None}),
    entry(REMOTE | {"args": "", "env": [], "sandbox": {"reed": 1}, "type": "Streamable_HTTP"}),
    entry({"command": ["server", "--flag"], "environment": {"A": "b"}, "timeout": 5000, "tools": ["*"]}),
    entry({"command": {"path": "server", "args": []}, "settings": {}, "autoApprove": [], "disabled": "false"}),
    entry({"transport": REMOTE | {"type": "sse"}}),
    entry({"settings": {"token": "x"}, "sorce": "extension"}),
    entry(REMOTE | {"auth": "oauth", "scopes": ["a"]}),
    entry(REMOTE | {"auth": {"CLIENT_ID": "a"}}),
    entry(REMOTE | {"oauth": {"enabled": True, "grant_type": "authorization-code", "scopes": ["a"], "note": "x"}}),
    entry(REMOTE | {"oauth": {"tokens": {}, "redirectUrl": "x"}}),
    entry(REMOTE | {"oauth": {"enabled": False, "clientIdd": "x"}}),
    entry({"enabled": False, "comand": "server", "warm": "lots"}),
    entry(STDIO | {"disabled": "True", "argz": [], "args": 5}),
]

REFUSED: list[Any] = [
    settings(maxSesions=9),
    settings(anything=None),
    settings(auth={"keys": [{"key": "k", "usr": "ada"}]}),
    settings(profiles={"a": {"rate_limit": {"perSecond": 1, "bursts": 2}}}),
    settings(defaults={"note": "x"}),
    settings(defaults={"timeout": 5}),
    settings(defaults={"sandbox": {"note": "x"}}),
    settings(maxSessions=9, max_sessions=9),
    settings(maxSessions="many"),
    settings(maxSessions=0),
    settings(workers=1.5),
    settings(queueTimeout="30x"),
    settings(adminMayRunCommands="yes"),
    settings(allowedHosts="a.invalid"),
    settings(hooks=[REMOTE | {"onError": "ignore"}]),
    settings() | {"Sidecar": {"workers": 2}},
    {"mcpServers": {}, "auth": {"keys": [{"key": "k"}]}},
    {"mcpServers": {}, "defaults": {"denyTools": ["*"]}},
    {"mcpServers": {}, "hooks": [REMOTE]},
    {"mcpServers": {}, "profiles": {"a": {"servers": ["a"]}}},
    {"mcpServers": {"sidecar": {"workers": 2}}},
    {"mcpServers": []},
    entry("server"),
    entry({"program": "server"}),
    entry(STDIO | {"enabled": True, "args": "--flag"}),
    entry(STDIO | {"isolation": "threads"}),
    entry(REMOTE | {"type": "websocket"}),
]


@pytest.mark.parametrize("config", ACCEPTED, ids=json.dumps)
def test_what_the_proxy_accepts_is_accepted(tmp_path: Path, config: Any) -> None:
    for given in (config, rendered(config)):
        done = check(tmp_path, given)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("config", REFUSED, ids=json.dumps)
def test_what_the_proxy_refuses_is_refused(tmp_path: Path, config: Any) -> None:
    assert check(tmp_path, config).returncode == 2
    assert refusal(config)


LEFT_TO_THE_PROXY: list[Any] = [
    {"mcpServers": {}, "sidcar": {"max_sessions": 9}},
    {"mcpServer": {"a": STDIO}},
    {"servers": {"a": {"comand": "server"}}},
    {"mcp": {"a": STDIO | {"enviroment": {}}}},
    entry({"transport": REMOTE | {"heders": {}}}),
    entry(REMOTE | {"auth": "bearer"}),
]


@pytest.mark.parametrize("config", LEFT_TO_THE_PROXY, ids=json.dumps)
def test_the_chart_hides_no_mistake_from_the_proxy(tmp_path: Path, config: Any) -> None:
    assert check(tmp_path, rendered(config)).returncode == 2
