"""Valid definitions that use every optional field, and seeded ways to damage them."""

import copy
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

Object = dict[str, Any]
Place = tuple[str | int, ...]


def schema(identifier: str) -> Object:
    """Ajv compiles a root `$id` only once, so each schema needs its own."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$id": f"https://schemas.test/{identifier}",
        "type": "object",
        "title": "A note",
        "$defs": {
            "tag": {"$anchor": "tag", "type": "string", "pattern": r"^\p{L}[\w\-]{0,30}$", "minLength": 1},
            "tree": {
                "type": "object",
                "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
            },
            "a/b c": {"type": "integer", "minimum": 0, "exclusiveMaximum": 10, "multipleOf": 2},
            "part": {
                "$id": f"https://schemas.test/{identifier}/part",
                "$defs": {"flag": {"type": "boolean"}},
                "properties": {"on": {"$ref": "#/$defs/flag"}},
            },
        },
        "properties": {
            "tags": {"type": "array", "items": {"$ref": "#tag"}, "uniqueItems": True, "contains": {"const": "a"}},
            "tree": {"$ref": "#/$defs/tree", "description": "Grüße 🌍"},
            "even": {"$ref": "#/$defs/a~1b%20c"},
            "part": {"$ref": f"https://schemas.test/{identifier}/part"},
            "parent": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": None},
            "when": {"type": ["string", "null"], "format": "date-time", "examples": ["2026-01-02T03:04:05Z"]},
            "colour": {"type": "string", "enum": ["red", "green"], "deprecated": True},
            "pair": {"type": "array", "prefixItems": [{"type": "string"}, True], "items": False, "maxItems": 2},
            "either": {"oneOf": [{"type": "number"}, {"allOf": [{"type": "string"}, {"not": {"maxLength": 3}}]}]},
            # These are names and data that only look like keywords.
            "id": {"type": "object", "default": {"type": "unheard of", "$ref": "#/nowhere", "pattern": "("}},
            "type": {"const": {"id": None, "nullable": True}},
            "pattern": {
                "type": "object",
                "patternProperties": {"^x-(?<rest>.+)(?<!-)$": {"type": "string"}},
                "propertyNames": {"maxLength": 20},
                "additionalProperties": {"type": "number"},
            },
        },
        "required": ["tags", "id"],
        "if": {"required": ["when"]},
        "then": {"minProperties": 3},
        "else": {"dependentRequired": {"even": ["colour"]}},
        "additionalProperties": False,
    }


def older_schema() -> Object:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "definitions": {"word": {"$id": "#word", "type": "string", "pattern": r"^(\w)\1?[^\s/]*\u00e9?$"}},
        "properties": {
            "pair": {"type": "array", "items": [{"$ref": "#word"}, {"type": "number"}], "additionalItems": False},
            "word": {"$ref": "#/definitions/word"},
            "again": {"$ref": "#/properties/pair"},
            "maybe": {"type": "string", "nullable": True, "format": "uri", "x-order": 1},
        },
        "dependencies": {"pair": ["word"], "word": {"required": ["maybe"]}},
        "required": ["pair"],
    }


def described(name: str) -> Object:
    return {
        "name": name,
        "title": "A title",
        "description": "What it is for.",
        "icons": [{"src": "https://icons.test/a.png", "mimeType": "image/png", "sizes": ["48x48"], "theme": "dark"}],
        "_meta": {"example.test/note": {"kept": [1, None]}},
    }


def tool(name: str) -> Object:
    hints = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}
    return described(name) | {
        "inputSchema": schema(f"{name}/input"),
        "outputSchema": schema(f"{name}/output"),
        "annotations": {"title": "A title", **hints},
        "execution": {"taskSupport": "optional"},
    }


def older_tool(name: str) -> Object:
    return tool(name) | {"inputSchema": older_schema(), "outputSchema": older_schema()}


def prompt(name: str) -> Object:
    topic = {"name": "topic", "title": "Topic", "description": "What to write about.", "required": True}
    return described(name) | {"arguments": [topic, {"name": "tone"}]}


def annotated(name: str) -> Object:
    annotations = {"audience": ["user", "assistant"], "priority": 0.5, "lastModified": "2024-02-29T03:04:05.6+02:00"}
    return described(name) | {"mimeType": "text/plain", "annotations": annotations}


def resource(name: str) -> Object:
    return annotated(name) | {"uri": f"notes://all/{name}", "size": 12}


def template(name: str) -> Object:
    return annotated(name) | {"uriTemplate": f"notes://all/{name}/{{page}}"}


# JavaScript refuses each of these in Unicode mode, though it takes many of them otherwise.
BAD_PATTERNS = r"""
    ( [ ) * \ a** a++ a{2,1} a{1}{2} [z-a] ^* \b+ (?i)a (?i:a) (?P<n>a) (?>a) (?#c) (?<n>a)(?<n>b) (?<n>a)|(?<n>b)
    \- \_ \: \@ \" \# \a \A \Z \h { } ] a{ a{,3} [\w-.] [a-\d] [\B] [[:alpha:]] (?=a)* (?<=a)+ \k<n> \1 (a)\2 \01 \c1
    \x1 \u12 \u{110000} \pL \p{Latin} \p{Alnum} \p{letter} \p{Script=Nowhere} [\p{L}-z] (?<1>a)
""".split()  # noqa: SIM905

# Each of these is merged into a schema.
SCHEMA_FAULTS: list[Object] = [
    *({"pattern": pattern} for pattern in BAD_PATTERNS),
    *({"patternProperties": {pattern: {"type": "string"}}} for pattern in ("(", r"\_")),
    *({"type": name} for name in ("int", "any", "String", ["string", "file"], [], [None], {"type": "string"})),
    *({"$ref": target} for target in ("#/$defs/gone", "#gone", "gone.json", "#/%zz", "#/required/9", "#/title", "#")),
    {"$ref": "https://json-schema.org/draft/2020-12/schema"},
    {"$ref": "#/properties/parent/default"},
    {"$ref": "#/properties/id/default"},
    {"$ref": "#/$defs/part/properties/on"},
    {"$ref": "#/$defs/loop", "$defs": {"loop": {"$ref": "#/$defs/loop", "description": "It names itself."}}},
    {"$ref": "#/$defs/one", "$defs": {"one": {"$ref": "#/$defs/two"}, "two": {"$ref": "#/$defs/one"}}},
    {"$ref": "#/elsewhere", "elsewhere": {"type": "int"}},
    {"$ref": "#/$defs/50%", "$defs": {"50%": {"type": "string"}}},
    {"$anchor": "top", "allOf": [{"$ref": "#top"}]},
    {"prefixItems": [{"$anchor": "first"}], "items": {"$ref": "#first"}},
    {"$defs": {"one": {"$anchor": "twice"}, "two": {"$anchor": "twice", "type": "string"}}},
    {"$defs": {"one": {"$id": "twice"}, "two": {"$id": "twice", "type": "string"}}},
    {"x-one": {"$id": "twice"}, "x-two": {"$id": "twice", "type": "string"}},
    {"x-one": {"$anchor": "not a name"}},
    {"$id": "https://schemas.test/NAME/inner", "$defs": {"word": {"type": "string"}}, "$ref": "#/$defs/word"},
    *({"$id": it} for it in ("https://schemas.test/NAME/output", "NAME.json", "urn:NAME", "#tag", "#word", "", 3)),
    {"$id": "http://json-schema.org/draft-07/schema#"},
    *({key: name} for key in ("$anchor", "$dynamicAnchor") for name in ("tag", "a:b", "1st", "")),
    *({"nullable": value} for value in (True, False, "true")),
    {"type": ["string", "null"], "nullable": False},
    {"anyOf": [{"nullable": True}]},
    {"type": "text", "nullable": True},
    {"id": "note"},
    {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 0, "exclusiveMinimum": True},
    {"maximum": 9, "exclusiveMaximum": False},
    {"required": True},
    {"required": [1]},
    {"enum": []},
    {"items": [None]},
    {"properties": {"anything": True, "nothing": False}},
    {"properties": {"word": "string"}},
    {"dependencies": {"word": None}},
    {"$async": True, "minLength": 1},
    {"formatMinimum": "2026-01-01"},
    {"format": "email", "formatMaximum": "z"},
]

# These have the right type for their field, or nearly, and yet some SDK refuses them.
NEAR_MISSES: dict[str | int, list[Any]] = {
    "sizes": ["48x48", [48]],
    "theme": ["sepia"],
    "taskSupport": ["always"],
    "audience": ["user", ["system"]],
    "priority": [1.5, -0.1, "0.5"],
    "size": [1.5, "12"],
    "lastModified": [
        *("2026-01-02", "2026-01-02T03:04:05", "2026-01-02T03:04Z", "2026-01-02 03:04:05Z", "2026-01-02t03:04:05z"),
        *("2026-02-29T03:04:05Z", "2026-01-02T23:59:60Z", "2026-01-02T24:00:00Z", "2026-01-02T03:04:05+0200"),
    ],
}
WRONG_VALUES: list[Any] = [None, True, False, 7, -1.5, "", "text-NAME", [], [None], ["a"], [{}], {}, {"a": None}]
REMOVED = "(removed)"


def places(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Everything inside a value, at any depth."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*place, key), member
        yield from places(member, (*place, key))


@dataclass
class Sample:
    """A definition, and the changes that were made to it."""

    make: Callable[[str], Object]
    name: str
    changes: list[tuple[Place, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.original = self.make(self.name)
        self.definition = copy.deepcopy(self.original)

    def put(self, place: Place, value: Any) -> "Sample":
        """Sets or removes one member. `NAME` in the value stands for this sample's name."""
        self.changes.append((place, value))
        parent: Any = self.definition
        for key in place[:-1]:
            parent = parent[key]
        if value == REMOVED:
            del parent[place[-1]]
        else:
            parent[place[-1]] = json.loads(json.dumps(value).replace("NAME", self.name))
        return self

    def merge(self, place: Place, fault: Object) -> "Sample":
        for key, value in fault.items():
            self.put((*place, key), value)
        return self

    def damage(self, random: Random) -> "Sample":
        """Makes one change anywhere."""
        inside = list(places(self.definition))
        schemas = [at for at, it in inside if at[0] in ("inputSchema", "outputSchema") and isinstance(it, dict)]
        match random.choice(["fault", "fault", "reference", "value", "value"]) if schemas else "value":
            case "fault":
                return self.merge(random.choice(schemas), random.choice(SCHEMA_FAULTS))
            case "reference":
                source = random.choice(schemas)
                target = random.choice([at for at, _ in inside if at[0] == source[0]])
                steps = [str(key).replace("/", "~1") for key in target[1:]]
                return self.merge(source, {"$ref": "/".join(["#", *steps])})
        place, _ = random.choice(inside)
        return self.put(place, random.choice([REMOVED, None, *WRONG_VALUES, *NEAR_MISSES.get(place[-1], [])]))


def damaged(makers: list[Callable[[str], Object]], random: Random, count: int) -> Iterator[Sample]:
    """Every known fault once, and then `count` definitions with up to four random changes each."""
    numbers = itertools.count()

    def fresh(make: Callable[[str], Object] | None = None) -> Sample:
        return Sample(make or random.choice(makers), f"damaged-{next(numbers)}")

    first = makers[0]("first")
    for place, _ in places(first):
        if len(place) <= 2 or place[0] not in ("inputSchema", "outputSchema"):
            for value in (REMOVED, None, random.choice(WRONG_VALUES[1:]), *NEAR_MISSES.get(place[-1], [])):
                yield fresh(makers[0]).put(place, value)
    for fault in SCHEMA_FAULTS if "outputSchema" in first else []:
        yield fresh().merge(("outputSchema", "properties", "pair"), fault)
        if "pattern" not in fault:
            yield fresh().merge(("outputSchema",), fault)
    for _ in range(count):
        sample = fresh()
        for _ in range(random.randint(1, 4)):
            sample.damage(random)
        yield sample
