"""Whatever one server lists, the official SDKs can read all four lists through the proxy.

`DEFINITIONS_SEEDS=1,2,3` tries other damage.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import anyio
import pytest
from mcp import Client
from pydantic import ValidationError

from protocol.definitions import Object, Sample, damaged, older_tool, prompt, resource, template, tool
from rig import E2E, LEGACY, MODERN, Proxy, Rig, http, until
from sdk.clients import NODE

SEEDS = [int(seed) for seed in os.environ.get("DEFINITIONS_SEEDS", "1").split(",")]


@dataclass
class Kind:
    field: str
    method: str
    # The key by which a client asks for an item.
    key: str
    makers: list[Callable[[str], Object]]
    random_samples: int

    def listed_as(self, server: str, sample: Sample) -> str:
        return f"{server}__{sample.name}" if self.key == "name" else str(sample.original[self.key])

    def must_keep(self, sample: Sample) -> bool:
        """Whether it still has all that MCP requires of it."""
        if any(sample.definition.get(key) != sample.original[key] for key in ("name", self.key)):
            return False
        schema = sample.definition.get("inputSchema")
        return self.field != "tools" or (isinstance(schema, dict) and schema.get("type") == "object")


TOOLS = Kind("tools", "tools/list", "name", [tool, older_tool], 300)
KINDS = [
    TOOLS,
    Kind("prompts", "prompts/list", "name", [prompt], 100),
    Kind("resources", "resources/list", "uri", [resource], 100),
    Kind("resourceTemplates", "resources/templates/list", "uriTemplate", [template], 100),
]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.field)

# The samples of one server, by the field of their list.
Lists = dict[str, list[Sample]]


def valid(server: str) -> Lists:
    return {kind.field: [Sample(make, f"{server}-{make.__name__}") for make in kind.makers] for kind in KINDS}


def modern_list(proxy: Proxy, kind: Kind) -> list[Object]:
    terms = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": kind.method, "params": {"_meta": terms}}
    _, text = http("POST", proxy.url, request, {"MCP-Protocol-Version": MODERN, "Mcp-Method": kind.method})
    return list(json.loads(text)["result"][kind.field])


def serve(rig: Rig, servers: Mapping[str, Lists]) -> Proxy:
    """Starts a proxy, and waits for the first item of each list of each server, which must be a valid one."""
    entries = {}
    for server, lists in servers.items():
        path = rig.folder / f"{server}-lists.json"
        results = {kind.method: {kind.field: [sample.definition for sample in lists[kind.field]]} for kind in KINDS}
        path.write_text(json.dumps(results))
        entries[server] = {"command": sys.executable, "args": [str(E2E / "servers/listing_server.py"), str(path)]}
    proxy = rig.proxy({"mcpServers": entries, "sidecar": {"discoveryWait": "60s"}})

    def has_every_server(kind: Kind) -> bool:
        listed = [item.get(kind.key) for item in modern_list(proxy, kind)]
        return all(kind.listed_as(server, lists[kind.field][0]) in listed for server, lists in servers.items())

    for kind in KINDS:
        until(partial(has_every_server, kind), f"the {kind.field} of every server")
    return proxy


def read_with_typescript(proxy: Proxy) -> Any:
    return json.loads(subprocess.check_output([*NODE, E2E / "sdk/listing_client.mjs", proxy.url], timeout=300))


@dataclass
class Scene:
    servers: dict[str, Lists]
    proxy: Proxy
    # What `listing_client.mjs` printed.
    typescript: Any

    def samples(self, kind: Kind) -> dict[str, Sample]:
        return {kind.listed_as(server, it): it for server, lists in self.servers.items() for it in lists[kind.field]}

    def assert_complete(self, kind: Kind, items: list[Object]) -> None:
        listed = {item[kind.key] for item in items}
        lost = {key: it.changes for key, it in self.samples(kind).items() if kind.must_keep(it) and key not in listed}
        assert not lost, "\n".join(f"{key} is missing after {changes}" for key, changes in lost.items())


@pytest.fixture(scope="module", params=SEEDS, ids="seed-{}".format)
def scene(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Scene]:
    """A server with damaged definitions, between two that have only valid ones."""
    rig, random = Rig(tmp_path_factory.mktemp("definitions")), Random(request.param)
    servers = {server: valid(server) for server in ("before", "faulty", "after")}
    for kind in KINDS:
        servers["faulty"][kind.field] += damaged(kind.makers, random, kind.random_samples)
    try:
        proxy = serve(rig, servers)
        yield Scene(servers, proxy, read_with_typescript(proxy))
    finally:
        rig.close()


@each_kind
def test_the_typescript_sdk_reads_the_whole_list(scene: Scene, kind: Kind) -> None:
    report, samples = scene.typescript[kind.field], scene.samples(kind)
    if "error" in report:
        lines = [f"The SDK lost the list: {report['error']:.300}"]
        for refusal in report["refused"]:
            key = str(refusal["item"].get(kind.key))
            changes = samples[key].changes if key in samples else refusal["item"]
            lines.append(f"{key} is refused after {changes}: {' '.join(refusal['reason'].split()):.200}")
        pytest.fail("\n".join(lines), pytrace=False)
    scene.assert_complete(kind, report["read"])


@each_kind
@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_the_python_sdk_reads_the_whole_list(scene: Scene, revision: str, kind: Kind) -> None:
    async def read() -> Any:
        async with Client(scene.proxy.url, mode="legacy" if revision == LEGACY else "auto") as client:
            assert client.protocol_version == revision
            methods: dict[str, Any] = {
                "tools": client.list_tools,
                "prompts": client.list_prompts,
                "resources": client.list_resources,
                "resourceTemplates": client.list_resource_templates,
            }
            try:
                return await methods[kind.field]()
            except ValidationError as error:
                return error

    result = anyio.run(read)
    if isinstance(result, ValidationError):
        pytest.fail(f"The SDK lost the list: {result}", pytrace=False)
    scene.assert_complete(kind, result.model_dump(mode="json", by_alias=True)[kind.field])


@each_kind
@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_fields_that_were_not_damaged_arrive_unchanged(scene: Scene, revision: str, kind: Kind) -> None:
    items = scene.typescript[kind.field]["sent"] if revision == LEGACY else modern_list(scene.proxy, kind)
    samples = scene.samples(kind)
    for item in items:
        if sample := samples.get(str(item.get(kind.key))):
            skipped = {kind.key, *(place[0] for place, _ in sample.changes)}
            arrived, expected = ({k: v for k, v in it.items() if k not in skipped} for it in (item, sample.original))
            # As text, the order of keys counts too, and `true` is not `1`.
            assert json.dumps(arrived, indent=1) == json.dumps(expected, indent=1), sample.changes


def test_two_servers_may_give_one_id_to_different_schemas(rig: Rig) -> None:
    """Each is valid alone, but the TypeScript SDK keeps the schemas of all tools in one Ajv instance."""
    address = {"$id": "https://schemas.test/address", "type": "object"}
    schemas = {
        "whole": address | {"required": ["street"]},
        "part": {"type": "object", "properties": {"home": address | {"required": ["town"]}}},
    }
    servers = {server: valid(server) for server in schemas}
    for server, schema in schemas.items():
        servers[server]["tools"].append(Sample(tool, "address").put(("outputSchema",), schema))

    report = read_with_typescript(serve(rig, servers))["tools"]

    assert report.get("error") is None
    assert {"whole__address", "part__address"} <= {item["name"] for item in report["read"]}
