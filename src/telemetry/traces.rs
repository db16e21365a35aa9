//! OpenTelemetry spans over OTLP/HTTP, named by the MCP semantic conventions.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanKind, Status, TraceContextExt, Tracer as _, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig, WithHttpConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData};
use parking_lot::Mutex;
use strum::IntoEnumIterator;

use super::call::{CallEnd, CallOutcome};
use super::record::{CallRecord, Stage, wall_time};
use crate::caller::CallerId;
use crate::config::Redactor;
use crate::wire::{Json, Method, Object, meta};

/// A client chooses its request ids, so their length in a span is bounded.
const MAX_REQUEST_ID_CHARS: usize = 128;
const MAX_URI_CHARS: usize = 1024;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts spans, and exports them in batches.
pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// The span of one request. The span ends when it is dropped.
pub struct Span(Box<Mutex<opentelemetry_sdk::trace::Span>>);

impl Tracer {
    /// Returns `None` unless the standard `OTEL_*` variables ask for traces. This function blocks,
    /// so call it outside the async runtime.
    pub fn from_environment() -> Option<Self> {
        if !is_tracing_enabled() {
            return None;
        }
        let protocol = match otlp_setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => Protocol::HttpBinary,
            Some("http/json") => Protocol::HttpJson,
            Some(other) => {
                tracing::warn!(
                    "traces are off: the OTLP protocol {other:?} is not supported; use http/protobuf"
                );
                return None;
            }
        };
        let mut builder = SpanExporter::builder().with_http().with_protocol(protocol);
        if let Some(path) = otlp_setting("CERTIFICATE") {
            let client = client_trusting(&path)
                .inspect_err(|error| {
                    tracing::warn!(
                        "traces are off: the OTLP certificate {path:?} can't be used: {error}"
                    )
                })
                .ok()?;
            builder = builder.with_http_client(client);
        }
        let Ok(otlp) = builder.build() else {
            tracing::warn!("traces are off: the OTEL_* variables are invalid");
            return None;
        };
        let exporter = Exporter {
            otlp,
            is_failing: AtomicBool::new(false),
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(service_resource())
            .with_batch_exporter(exporter)
            .build();
        Some(Self {
            tracer: provider.tracer(env!("CARGO_PKG_NAME")),
            provider,
        })
    }

    /// Starts the span of a request. The span continues the trace in the params' `_meta`, or else
    /// the trace in the HTTP headers.
    pub fn start(
        &self,
        method: &Method,
        id: &Json,
        params: &Object,
        caller: &CallerId,
        headers: &http::HeaderMap,
    ) -> Span {
        let parent = parent_context(params, headers);
        let name = if let Method::Other(_) = method {
            "_OTHER"
        } else {
            method.as_ref()
        };
        let builder = self
            .tracer
            .span_builder(name.to_owned())
            .with_kind(SpanKind::Server);
        let started = builder.start_with_context(&self.tracer, &parent);
        let span = Span(Box::new(Mutex::new(started)));
        span.set("mcp.method.name", name);
        let unquoted_id = id.text().trim_matches('"');
        let request_id: String = unquoted_id.chars().take(MAX_REQUEST_ID_CHARS).collect();
        span.set("jsonrpc.request.id", &request_id);
        span.set_scope(caller);
        if matches!(
            method,
            Method::ReadResource | Method::Subscribe | Method::Unsubscribe
        ) && let Some(uri) = params.str("uri")
        {
            span.set("mcp.resource.uri", &showable_uri(&uri));
        }
        span
    }

    /// Says how a tool call ended, and gives its span a child for each stage that it went through.
    /// `target` is its server and its tool's listed name.
    pub fn record(
        &self,
        span: &Span,
        record: &CallRecord,
        end: CallEnd,
        target: Option<(&str, &str)>,
    ) {
        span.set("mcp_sidecar.call_id", &record.id.to_string());
        span.record(end, target);
        let parent = Context::new().with_remote_span_context(span.0.lock().span_context().clone());
        let progress = record.progress();
        for stage in Stage::iter() {
            let Some(time) = progress.time_in(stage) else {
                continue;
            };
            let began = wall_time(time.first_began);
            let builder = self
                .tracer
                .span_builder(<&str>::from(stage))
                .with_start_time(began);
            builder
                .start_with_context(&self.tracer, &parent)
                .end_with_timestamp(began + time.total);
        }
    }

    /// Exports the remaining spans, and blocks for up to `SHUTDOWN_TIMEOUT` to do so.
    pub fn shut_down(&self) {
        let _ = self.provider.shutdown_with_timeout(SHUTDOWN_TIMEOUT);
    }
}

/// Reads an environment variable. An empty value counts as unset.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads a setting of the OTLP exporter. The variable for traces overrides the general one.
fn otlp_setting(name: &str) -> Option<String> {
    env_var(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| env_var(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The exporter's library doesn't read the variable that names the collector's CA.
fn client_trusting(path: &str) -> Result<reqwest::blocking::Client, Box<dyn std::error::Error>> {
    let certificates = reqwest::Certificate::from_pem_bundle(&std::fs::read(path)?)?;
    if certificates.is_empty() {
        return Err("it has no certificate in PEM form".into());
    }
    let timeout = otlp_setting("TIMEOUT").and_then(|text| text.parse().ok());
    let timeout = timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
    Ok(reqwest::blocking::Client::builder()
        .tls_certs_only(certificates)
        .timeout(timeout)
        .build()?)
}

fn is_tracing_enabled() -> bool {
    let wants_otlp = match env_var("OTEL_TRACES_EXPORTER") {
        Some(exporters) => exporters.contains("otlp"),
        None => otlp_setting("ENDPOINT").is_some(),
    };
    let is_disabled =
        env_var("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    wants_otlp && !is_disabled
}

/// Describes the proxy to the collector. A service name from the environment overrides the default.
fn service_resource() -> Resource {
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let is_named_in_attributes = env_var("OTEL_RESOURCE_ATTRIBUTES")
        .is_some_and(|attributes| attributes.contains("service.name="));
    if !is_named_in_attributes && env_var("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(env!("CARGO_PKG_NAME"));
    }
    resource.build()
}

/// Reads the caller's trace context from `_meta` if that has a `traceparent`, and otherwise from
/// the HTTP headers.
fn parent_context(params: &Object, headers: &http::HeaderMap) -> Context {
    let in_params = meta::get(params, meta::TRACEPARENT).is_some();
    let field = |key: &str| {
        if in_params {
            meta::get(params, key)?.decode::<String>()
        } else {
            Some(headers.get(key)?.to_str().ok()?.to_owned())
        }
    };
    let mut carrier: HashMap<String, String> = HashMap::new();
    for key in [meta::TRACEPARENT, meta::TRACESTATE] {
        if let Some(value) = field(key) {
            carrier.insert(key.into(), value);
        }
    }
    TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier)
}

/// A URI may have a password or a token in it.
fn showable_uri(uri: &str) -> String {
    let masked = match url::Url::parse(uri) {
        Ok(url) if url.has_authority() => Redactor::default().redact_url(&url, |_| false),
        _ => uri.into(),
    };
    masked.chars().take(MAX_URI_CHARS).collect()
}

impl Span {
    pub fn trace_id(&self) -> String {
        self.0.lock().span_context().trace_id().to_string()
    }

    fn set_scope(&self, caller: &CallerId) {
        if let Some(tenant) = &caller.tenant {
            self.set("mcp_sidecar.tenant", tenant);
        }
        self.set("mcp_sidecar.profile", &caller.profile);
        self.set("mcp_sidecar.user", &caller.user);
        self.set("mcp_sidecar.thread", &caller.thread);
    }

    /// Sets an attribute.
    pub fn set(&self, key: &'static str, value: &str) {
        self.0
            .lock()
            .set_attribute(KeyValue::new(key, value.to_owned()));
    }

    /// Names the span after its tool or prompt, as in `tools/call git__git_status`. The `target`
    /// must be a listed name.
    pub fn name(&self, method: &Method, target: &str) {
        self.0
            .lock()
            .update_name(format!("{} {target}", method.as_ref()));
        if *method == Method::CallTool {
            self.set("gen_ai.operation.name", "execute_tool");
            self.set("gen_ai.tool.name", target);
        } else {
            self.set("gen_ai.prompt.name", target);
        }
    }

    /// Marks the span as failed, with `kind` as its `error.type`.
    pub fn fail(&self, kind: &str) {
        self.set("error.type", kind);
        self.0.lock().set_status(Status::error(""));
    }

    /// Says which tool was called, and how the call ended.
    fn record(&self, call: CallEnd, target: Option<(&str, &str)>) {
        if let Some((server, tool)) = target {
            self.name(&Method::CallTool, tool);
            self.set("mcp_sidecar.server", server);
        }
        if call.is_replay {
            self.set("mcp_sidecar.replay", "true");
        }
        self.set("mcp_sidecar.outcome", call.outcome.into());
        if let Some(code) = call.code {
            self.fail(code.into());
        } else if call.outcome == CallOutcome::ToolError {
            self.fail(call.outcome.into());
        }
    }

    /// Writes this span's context into the params' `_meta`, so that the server's spans become its
    /// children.
    pub fn propagate(&self, params: &mut Object) {
        let span = self.0.lock();
        let context = span.span_context();
        let meta = params.object_or_insert(meta::META);
        let parent = format!(
            "00-{}-{}-{:02x}",
            context.trace_id(),
            context.span_id(),
            context.trace_flags().to_u8()
        );
        meta.set(meta::TRACEPARENT, parent.as_str());
        let state = context.trace_state().header();
        if !state.is_empty() && !meta.has(meta::TRACESTATE) {
            meta.set(meta::TRACESTATE, state.as_str());
        }
    }
}

/// Wraps the OTLP exporter to log when exports begin to fail and when they work again, because the
/// library's own logs are filtered out.
#[derive(Debug)]
struct Exporter {
    otlp: SpanExporter,
    is_failing: AtomicBool,
}

impl opentelemetry_sdk::trace::SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.otlp.export(batch).await;
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        match &result {
            Err(error) if !was_failing => {
                tracing::warn!("spans are lost until the collector takes them: {error}")
            }
            Ok(()) if was_failing => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        result
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.otlp.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
