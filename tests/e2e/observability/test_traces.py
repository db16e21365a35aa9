"""Spans, as an OTLP/HTTP receiver gets them."""

import json
import ssl
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from rig import DEMO, Proxy, Rig, until
from servers import scripted_server

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
OTHER_TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


class Receiver(HTTPServer):
    def __init__(self) -> None:
        self.exports: list[tuple[dict[str, str], bytes]] = []
        self.status = 200
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers["content-length"]))
                self.send_response(receiver.status)
                receiver.exports.append((headers | {":path": self.path}, body))
                self.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def batches(self) -> list[ResourceSpans]:
        return [it for _, body in self.exports for it in ExportTraceServiceRequest.FromString(body).resource_spans]

    def spans(self, kind: int = Span.SPAN_KIND_SERVER) -> list[Span]:
        spans = [span for batch in self.batches() for scope in batch.scope_spans for span in scope.spans]
        return [span for span in spans if span.kind == kind]


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield receiver
        receiver.shutdown()


def start(rig: Rig, env: Mapping[str, str], **servers: Any) -> Proxy:
    mirror = scripted_server.entry(rig.folder / "tools.json", {"params": ""})
    return rig.proxy({"mcpServers": {"mirror": mirror, **servers}}, env)


def meta_seen_by_server(proxy: Proxy, meta: Any = None, headers: Mapping[str, str] | None = None) -> Any:
    return proxy.call("mirror__params", meta=meta, headers=headers)["result"]["structuredContent"].get("_meta", {})


def stop(proxy: Proxy) -> None:
    """The proxy sends its last spans before it exits, so whatever is missing afterwards was never sent."""
    proxy.process.terminate()
    assert proxy.process.wait(60) == 0


def attributes(pairs: Iterable[KeyValue]) -> dict[str, str]:
    return {pair.key: pair.value.string_value for pair in pairs}


def test_a_call_is_a_span_named_by_the_conventions(rig: Rig, receiver: Receiver) -> None:
    proxy = start(rig, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url})
    proxy.call("mirror__params", {"password": "never exported"}, headers={"X-Mcp-User": "ann"})
    stop(proxy)

    [span] = receiver.spans()
    assert (span.name, span.kind, span.parent_span_id) == ("tools/call mirror__params", Span.SPAN_KIND_SERVER, b"")
    assert span.status.code == Status.STATUS_CODE_UNSET
    seen = attributes(span.attributes)
    assert len(seen.pop("mcp_sidecar.call_id")) == 16
    assert seen == {
        "mcp.method.name": "tools/call",
        "jsonrpc.request.id": "1",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "mirror__params",
        "mcp_sidecar.server": "mirror",
        "mcp_sidecar.outcome": "ok",
        "mcp_sidecar.profile": "default",
        "mcp_sidecar.user": "ann",
        "mcp_sidecar.thread": "default",
    }
    connect, server = receiver.spans(Span.SPAN_KIND_INTERNAL)
    assert (connect.name, server.name) == ("connect", "server")
    assert connect.parent_span_id == server.parent_span_id == span.span_id
    assert attributes(receiver.batches()[0].resource.attributes)["service.name"] == "mcp-sidecar"
    [(headers, body)] = receiver.exports
    assert (headers[":path"], headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
    assert b"never exported" not in body


def test_a_read_names_its_resource_without_its_secrets(rig: Rig, receiver: Receiver) -> None:
    proxy = start(rig, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url})
    uri = "db://ann:hidden@host/table?key=hidden"
    proxy.request("resources/read", {"uri": uri}, {"Mcp-Name": uri})
    stop(proxy)

    [span] = receiver.spans()
    assert attributes(span.attributes)["mcp.resource.uri"] == "db://***@host/table?key=***"


@pytest.mark.parametrize("is_trusted", [True, False])
def test_the_certificate_variable_names_the_collectors_ca(rig: Rig, is_trusted: bool) -> None:
    certificate, key = rig.folder / "collector.pem", rig.folder / "collector.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=collector -addext subjectAltName=IP:127.0.0.1"
    more = ["-addext", "basicConstraints=critical,CA:FALSE", "-out", str(certificate), "-keyout", str(key)]
    subprocess.run(command.split() + more, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Receiver() as receiver:
        receiver.socket = context.wrap_socket(receiver.socket, server_side=True)
        threading.Thread(target=receiver.serve_forever, args=[0.02], daemon=True).start()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url.replace("http:", "https:"),
            "OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificate) if is_trusted else "",
        }
        proxy = start(rig, env)
        proxy.call("mirror__params")
        stop(proxy)
        receiver.shutdown()
    assert bool(receiver.spans()) == is_trusted


def test_failures_have_an_error_type(rig: Rig, receiver: Receiver) -> None:
    proxy = start(rig, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}, slow=DEMO | {"maxCallTime": "100ms"})
    proxy.call("mirror__params", {"fail": True})
    proxy.call("slow__wait", {"seconds": 60})
    proxy.call("made_up")
    stop(proxy)

    assert {span.name: attributes(span.attributes)["error.type"] for span in receiver.spans()} == {
        "tools/call mirror__params": "tool_error",
        "tools/call slow__wait": "MCP_TOOL_TIMEOUT",
        # A name that only a client has said never names a span.
        "tools/call": "-32602",
    }
    assert {span.status.code for span in receiver.spans()} == {Status.STATUS_CODE_ERROR}


@pytest.mark.parametrize(
    ("meta", "headers"),
    [
        ({"traceparent": TRACEPARENT, "tracestate": "vendor=1"}, {}),
        ({}, {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}),
        ({"traceparent": TRACEPARENT, "tracestate": "vendor=1"}, {"traceparent": OTHER_TRACEPARENT}),
    ],
    ids=["meta", "header", "meta wins"],
)
def test_the_callers_trace_goes_on_to_the_server(rig: Rig, receiver: Receiver, meta: Any, headers: Any) -> None:
    proxy = start(rig, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url})
    seen = meta_seen_by_server(proxy, meta, headers)
    stop(proxy)

    [span] = receiver.spans()
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "vendor=1")
    assert (seen["traceparent"], seen.get("tracestate")) == (f"00-{TRACE}-{span.span_id.hex()}-01", "vendor=1")


def test_the_standard_variables_shape_the_export(rig: Rig, receiver: Receiver) -> None:
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url}/custom",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=blue",
        "OTEL_SERVICE_NAME": "gateway",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    proxy = start(rig, env)
    proxy.call("mirror__params")
    proxy.call("mirror__params", meta={"traceparent": TRACEPARENT})
    stop(proxy)

    [(headers, body)] = receiver.exports
    assert (headers[":path"], headers["x-tenant"]) == ("/custom", "blue")
    [batch] = json.loads(body)["resourceSpans"]
    assert {"key": "service.name", "value": {"stringValue": "gateway"}} in batch["resource"]["attributes"]
    assert {span["traceId"] for span in batch["scopeSpans"][0]["spans"]} == {TRACE}


def test_a_collector_that_refuses_is_logged_once_without_secrets(rig: Rig, receiver: Receiver) -> None:
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url}/?key=hidden",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=hidden",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1",
    }
    receiver.status = 401
    proxy = start(rig, env)
    # A call to no tool only waits for the lists, and so is two spans.
    proxy.call("made_up")
    proxy.call("made_up")
    until(lambda: len(receiver.exports) == 4, "both refusals")
    receiver.status = 200
    proxy.call("mirror__params")
    stop(proxy)

    log = (rig.folder / "proxy.log").read_text()
    [failure] = [line for line in log.splitlines() if "spans are lost" in line]
    assert "401" in failure
    assert log.count("the collector takes spans again") == 1
    assert "hidden" not in log


@pytest.mark.parametrize(
    "switch",
    [{"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}],
    ids=["no endpoint", "disabled", "no exporter"],
)
def test_when_off_nothing_is_sent_or_changed(rig: Rig, receiver: Receiver, switch: dict[str, str]) -> None:
    proxy = start(rig, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url} | switch)
    assert "traceparent" not in meta_seen_by_server(proxy)
    assert meta_seen_by_server(proxy, {"traceparent": TRACEPARENT})["traceparent"] == TRACEPARENT
    stop(proxy)
    assert receiver.exports == []
