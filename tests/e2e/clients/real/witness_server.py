"""A stdio MCP server that writes down all that it was given, in `NAME.PID.json` in the journal folder.

    witness_server.py JOURNAL NAME legacy|modern [ARG...]

A modern one speaks both eras. Its instructions, tools and results name its folder and its `DATABASE`, so those of
another window can't pass for its own.
"""

import json
import os
import resource
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MODERN = "2026-07-28"
INSTRUCTIONS_BEGIN = "Guidance from the witness"
CAPABILITIES: Json = {"tools": {}}
PROTOCOL_META = "io.modelcontextprotocol/"


def inheritance() -> Json:
    # Python adds to `os.environ`, so this reads what the process was started with.
    variables = Path("/proc/self/environ").read_text().split("\0")[:-1]
    return {
        "arguments": sys.orig_argv,
        "environment": dict(variable.split("=", 1) for variable in variables),
        "folder": os.getcwd(),
        "umask": f"{os.umask(0o022):03o}",
        "limits": {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in ("NOFILE", "FSIZE")},
        "niceness": os.nice(0),
    }


def tools(about: str) -> list[Json]:
    schema = {"type": "object", "properties": {"query": {"type": "string", "description": "Any text."}}}
    output = {"type": "object", "properties": {"about": {"type": "string"}}}
    return [
        {"name": "query", "description": f"Asks {about}.", "inputSchema": schema, "outputSchema": output},
        {"name": "fail", "description": "Fails.", "inputSchema": schema, "annotations": {"readOnlyHint": True}},
        {"name": "refuse", "title": "Refuse", "description": "Gives a protocol error.", "inputSchema": schema},
        # Names that a client must change, and one that looks as if a proxy had made it.
        *({"name": name, "description": "Unused.", "inputSchema": schema} for name in ("a.b/c d", "a__b", "x" * 70)),
    ]


def reply(method: str, params: Json, name: str, is_modern: bool) -> Json:
    about = f"{name} in {Path.cwd().name} on {os.environ.get('DATABASE')}"
    identity = {"name": f"witness-{name}", "title": "Witness", "version": "1"}
    greeting = {"capabilities": CAPABILITIES, "instructions": f"{INSTRUCTIONS_BEGIN}: this is {about}."}
    in_modern_era = is_modern and f"{PROTOCOL_META}protocolVersion" in params.get("_meta", {})
    caching = {"ttlMs": 0, "cacheScope": "private"} if in_modern_era else {}
    result: Json
    match method, params.get("name"):
        case "initialize", _:
            result = {"protocolVersion": params["protocolVersion"], "serverInfo": identity, **greeting}
        case "server/discover", _ if is_modern:
            result = {"supportedVersions": [MODERN], **greeting, **caching}
        case "ping", _:
            result = {}
        case "tools/list", _:
            result = {"tools": tools(about), **caching}
        case "tools/call", "query":
            result = {"content": [{"type": "text", "text": f"Rows of {about}"}], "structuredContent": {"about": about}}
        case "tools/call", "fail":
            result = {"content": [{"type": "text", "text": f"No rows in {about}"}], "isError": True}
        case "tools/call", _:
            return {"error": {"code": -32602, "message": f"Refused by {about}"}}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    if in_modern_era:
        result |= {"resultType": "complete", "_meta": {f"{PROTOCOL_META}serverInfo": identity}}
    return {"result": result}


def main(journal: Path, name: str, is_modern: bool) -> None:
    parent = Path(f"/proc/{os.getppid()}/cmdline").read_text().replace("\0", " ")
    record: Json = {**inheritance(), "parent": parent, "handshake": None, "calls": []}

    def write_down() -> None:
        # In one step, since a client may kill its server at any time.
        draft = journal / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(record))
        draft.replace(journal / f"{name}.{os.getpid()}.json")

    write_down()
    for request in map(json.loads, sys.stdin):
        if "id" not in request or "method" not in request:
            continue
        method, params = request["method"], request.get("params", {})
        if method == "initialize":
            record["handshake"] = params
        elif method == "tools/call":
            # The protocol's own keys are a modern client's handshake. The others hold IDs that are new each time.
            meta = {key: it if key.startswith(PROTOCOL_META) else "…" for key, it in params.get("_meta", {}).items()}
            record["calls"].append(params | {"_meta": meta})
        write_down()
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply(method, params, name, is_modern)}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "modern")
