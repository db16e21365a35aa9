"""Generates the chart's schema for `config` from proxy-config.schema.json: `python3 scripts/chart_schema.py`.

That schema has only the spellings of the docs, so it is widened here to all that the proxy reads. Unknown keys in a
server's entry are left to the proxy, since other clients' files have keys of their own there.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "proxy-config.schema.json"
VALUES_SCHEMA = ROOT / "charts/mcp-sidecar/values.schema.json"

Schema = dict[str, Any]

# What other clients call the types of server.
OTHER_TYPES = ["local", "remote", "streamable-http"]
# Top-level lists that may turn a server off.
SERVER_LISTS = "disabledMcpServers disabledMcpjsonServers deniedMcpServers allowMCPServers excludeMCPServers"
PROGRAM_KEYS, REMOTE_KEYS = "args env envFile cwd inheritEnv sandbox", "headers oauth tls"

# Any string with a variable in it may stand for any scalar.
VARIABLE = "[${]"
NUMBER = r"\+?[0-9.]+([eE][+-]?[0-9]+)?"
UNIT = "nanos|millis|[num]sec|[nuµm]s|(second|sec|minute|min|hour|hr|day|week|wk|month|year|yr)s?|[smhdwMy]"
SCALARS: dict[str, Schema] = {
    "string": {"type": ["string", "number", "boolean", "null"]},
    "boolean": {"type": ["boolean", "string", "null"], "pattern": rf"(?i)^\s*(true|false)\s*$|{VARIABLE}"},
    "integer": {"type": ["integer", "string", "null"], "pattern": rf"^\s*{NUMBER}\s*$|{VARIABLE}"},
    "number": {"type": ["number", "string", "null"], "pattern": rf"^\s*{NUMBER}\s*$|{VARIABLE}"},
    "duration": {
        "type": ["number", "string", "null"],
        "minimum": 0,
        "pattern": rf"^\s*({NUMBER}|([0-9.\s]+({UNIT}))+)\s*$|{VARIABLE}",
    },
}


def ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/config.{name}"}


def spellings(*words: str) -> str:
    """A pattern for these words in any letter case, with any separators."""
    gap = r"[\W_]*"
    choices = "|".join(gap.join(re.findall("[a-z0-9]", word.lower())) for word in words)
    return f"(?i)^{gap}({choices}){gap}$"


def where(keys: str, schema: Schema) -> Schema:
    return {"patternProperties": {spellings(*keys.split()): schema}}


def lacks(keys: str) -> Schema:
    return where(keys, {"type": "null"})


def widen(schema: Schema, is_strict: bool) -> Schema:
    """Accepts what the proxy reads as a value of `schema`. With `is_strict`, unknown keys are refused."""
    match schema:
        case {"$ref": _}:
            return ref("defaults")
        case {"anyOf": choices}:
            return {"anyOf": [widen(choice, is_strict) for choice in choices]}
        case {"enum": words}:
            return {
                "anyOf": [{"enum": [*words, None]}, {"type": "string", "pattern": f"{spellings(*words)}|{VARIABLE}"}]
            }
        case {"properties": properties}:
            return section(properties, is_strict)
        case {"type": "object", "additionalProperties": values}:
            return {"type": ["object", "null"], "additionalProperties": widen(values, is_strict)}
        case {"type": "object"}:
            return {"type": "object"}
        case {"type": "array", "items": items}:
            return {"type": ["array", "null"], "items": widen(items, is_strict)}
        case {"type": ["string", "number"]}:
            return ref("duration")
        case {"type": "string" | ["string", *_]}:
            return ref("string")
        case {"type": [*kinds]}:
            return {"anyOf": [widen(schema | {"type": kind}, is_strict) for kind in kinds]}
        case {"type": kind} if kind in SCALARS:
            bounds: Schema = {key: schema[key] for key in ("minimum", "exclusiveMinimum", "maximum") if key in schema}
            return {"allOf": [ref(kind)], **bounds} if bounds else ref(kind)
    raise ValueError(f"no rule for {schema}")


def section(properties: Schema, is_strict: bool) -> Schema:
    """The patterns check the values, and the plain names are there for editors to complete."""
    return {
        "type": ["object", "null"],
        "properties": {key: {"description": it.get("description", "")} for key, it in properties.items()},
        "patternProperties": {spellings(key): widen(it, is_strict) for key, it in properties.items()},
        "additionalProperties": not is_strict,
    }


def server(native: Schema) -> Schema:
    """An entry in the file, which unlike `defaults` may be written for another client."""
    checked = native | {"type": {"enum": native["type"]["enum"] + OTHER_TYPES}}
    # Other clients give these two in other shapes.
    del checked["command"], checked["oauth"]

    def only(keys: Iterable[str]) -> Schema:
        return {"patternProperties": {spellings(key): widen(checked[key], False) for key in keys if key in checked}}

    # The proxy doesn't judge an entry that is turned off, nor the keys of the other type of server.
    program, remote = PROGRAM_KEYS.split(), REMOTE_KEYS.split()
    is_on = [where("enabled isActive", {"enum": [True, None]}), where("disabled", {"enum": [False, None]})]
    # The first two choices are there for Helm's message. An extension of Zed has only `settings`.
    targets = [
        {"required": ["command"]},
        {"required": ["url"]},
        {"not": lacks("command url serverUrl httpUrl transport settings")},
    ]
    return {
        "type": "object",
        "properties": section(native, False)["properties"],
        "if": {"allOf": is_on},
        "then": {
            "allOf": [
                {"anyOf": targets},
                only(key for key in checked if key not in program + remote),
                {"if": lacks("url serverUrl httpUrl transport"), "then": only(program)},
                {"if": lacks("command transport"), "then": only(remote)},
            ]
        },
    }


def misplaced(settings: Schema, native: Schema) -> Schema:
    """Refuses a setting that restricts access when it is outside `sidecar`, where it would do nothing.

    Other programs have top-level keys of these names too, so one counts only if all that is in it is the proxy's.
    """

    def holds_only(keys: Iterable[str]) -> Schema:
        return {"type": "object", "propertyNames": {"pattern": spellings(*keys)}}

    hook = holds_only(settings["hooks"]["items"]["properties"])
    profile = holds_only(settings["profiles"]["additionalProperties"]["properties"])
    shapes = {
        "auth": holds_only(settings["auth"]["properties"]),
        # With a command or a URL, it is a server of that name.
        "defaults": holds_only(key for key in native if key not in ("command", "url")),
        "hooks": {"type": "array", "items": hook},
        "profiles": {"type": "object", "additionalProperties": profile},
    }
    return {"patternProperties": {spellings(key): {"if": shape, "then": ref("blank")} for key, shape in shapes.items()}}


def definitions(source: Schema) -> Schema:
    native = source["$defs"]["server"]["properties"]
    settings = section(source["properties"]["sidecar"]["properties"], True)
    settings["propertyNames"] = {
        "description": "The addresses come from `bindAddress` and `ports`.",
        "not": {"enum": ["listen", "opsListen", "ops_listen"]},
    }
    none_is_off = [
        lacks(SERVER_LISTS),
        where("mcp", lacks("allowed excluded")),
        where("sidecar", where("defaults", where("enabled", {"enum": [True, None]}))),
    ]
    root = {
        "type": "object",
        "properties": {"mcpServers": {}, "sidecar": {}},
        "patternProperties": {
            spellings("sidecar"): ref("sidecar"),
            spellings("mcpServers"): {"type": ["object", "null"]},
        },
        "allOf": [misplaced(source["properties"]["sidecar"]["properties"], native)],
        "if": {"allOf": none_is_off},
        "then": where("mcpServers", {"additionalProperties": ref("server")}),
    }
    parts = {"root": root, "sidecar": settings, "server": server(native), "defaults": section(native, True)}
    parts["blank"] = {"type": ["object", "array", "null"], "maxItems": 0, "additionalProperties": ref("blank")}
    return {f"config.{name}": schema for name, schema in (parts | SCALARS).items()}


def dump(value: Any, indent: str = "", lead: int = 0) -> str:
    """JSON with each part on one line where that fits. The `lead` is the width of the key before it."""
    line = json.dumps(value)
    if len(indent) + lead + len(line) < 120 or not isinstance(value, dict | list) or is_leaf(value):
        return line
    inner = indent + "  "
    keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = value.values() if isinstance(value, dict) else value
    lines = ",\n".join(inner + key + dump(item, inner, len(key)) for key, item in zip(keys, items, strict=True))
    return f"{line[0]}\n{lines}\n{indent}{line[-1]}"


def is_leaf(value: Schema | list[Any]) -> bool:
    return isinstance(value, dict) and value.keys() in ({"$ref"}, {"description"})


def generate() -> str:
    """The text of the values' schema. Only the definitions named `config.*` are replaced."""
    source, values = json.loads(SOURCE.read_text()), json.loads(VALUES_SCHEMA.read_text())
    kept = {name: schema for name, schema in values["definitions"].items() if not name.startswith("config.")}
    values["definitions"] = kept | definitions(source)
    return dump(values) + "\n"


if __name__ == "__main__":
    VALUES_SCHEMA.write_text(generate())
