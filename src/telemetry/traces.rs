//! OpenTelemetry spans over OTLP/HTTP, named by the MCP semantic conventions.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData};

use crate::wire::{Json, Method, Object, meta};

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// Ends on drop.
pub struct Span(Box<opentelemetry_sdk::trace::Span>);

impl Tracer {
    /// `None` unless the standard variables ask for traces. Blocks, so call it outside the runtime.
    pub fn from_environment() -> Option<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let otlp = |name| {
            variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
                .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let is_on = variable("OTEL_TRACES_EXPORTER")
            .map_or(otlp("ENDPOINT").is_some(), |it| it.contains("otlp"));
        if !is_on || variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
        {
            return None;
        }
        let protocol = match otlp("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => Protocol::HttpBinary,
            Some("http/json") => Protocol::HttpJson,
            Some(other) => {
                tracing::warn!(
                    "traces are off: the OTLP protocol {other:?} is not supported; use http/protobuf"
                );
                return None;
            }
        };
        let Ok(otlp) = SpanExporter::builder()
            .with_http()
            .with_protocol(protocol)
            .build()
        else {
            tracing::warn!("traces are off: the OTEL_* variables are invalid");
            return None;
        };
        let exporter = Exporter {
            otlp,
            is_failing: AtomicBool::new(false),
        };
        let mut resource = Resource::builder()
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let is_named =
            variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="));
        if !is_named && variable("OTEL_SERVICE_NAME").is_none() {
            resource = resource.with_service_name(env!("CARGO_PKG_NAME"));
        }
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        Some(Self {
            tracer: provider.tracer(env!("CARGO_PKG_NAME")),
            provider,
        })
    }

    /// Continues the trace in the params' `_meta`, or else the one in the HTTP headers.
    pub fn start(
        &self,
        method: &Method,
        id: &Json,
        params: &Object,
        headers: &http::HeaderMap,
    ) -> Span {
        let in_params = meta::get(params, meta::TRACEPARENT).is_some();
        let field = |key: &str| {
            if in_params {
                meta::get(params, key)?.decode::<String>()
            } else {
                Some(headers.get(key)?.to_str().ok()?.to_owned())
            }
        };
        let fields = [meta::TRACEPARENT, meta::TRACESTATE]
            .into_iter()
            .filter_map(|key| Some((key.into(), field(key)?)));
        let carrier: HashMap<String, String> = fields.collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let name = if let Method::Other(_) = method {
            "_OTHER"
        } else {
            method.as_ref()
        };
        let span = self
            .tracer
            .span_builder(name.to_owned())
            .with_kind(SpanKind::Server);
        let mut span = Span(Box::new(span.start_with_context(&self.tracer, &parent)));
        span.set("mcp.method.name", name);
        span.set(
            "jsonrpc.request.id",
            &id.text()
                .trim_matches('"')
                .chars()
                .take(128)
                .collect::<String>(),
        );
        span
    }

    /// Sends what is left. Blocks.
    pub fn shut_down(&self) {
        let _ = self.provider.shutdown_with_timeout(Duration::from_secs(2));
    }
}

impl Span {
    pub fn set(&mut self, key: &'static str, value: &str) {
        self.0.set_attribute(KeyValue::new(key, value.to_owned()));
    }

    /// Names the span after a tool or prompt that is in a list, as in `tools/call git__git_status`.
    pub fn name(&mut self, method: &Method, target: &str) {
        self.0.update_name(format!("{} {target}", method.as_ref()));
        if *method == Method::CallTool {
            self.set("gen_ai.operation.name", "execute_tool");
            self.set("gen_ai.tool.name", target);
        } else {
            self.set("gen_ai.prompt.name", target);
        }
    }

    pub fn fail(&mut self, kind: &str) {
        self.set("error.type", kind);
        self.0.set_status(Status::error(""));
    }

    /// Makes a server's spans children of this one.
    pub fn propagate(&self, params: &mut Object) {
        let (span, meta) = (self.0.span_context(), params.object_or_insert(meta::META));
        let parent = format!(
            "00-{}-{}-{:02x}",
            span.trace_id(),
            span.span_id(),
            span.trace_flags().to_u8()
        );
        meta.set(meta::TRACEPARENT, parent.as_str());
        let state = span.trace_state().header();
        if !state.is_empty() && !meta.has(meta::TRACESTATE) {
            meta.set(meta::TRACESTATE, state.as_str());
        }
    }
}

/// Logs when exports begin to fail and when they work again, since the library's own logs are filtered out.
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
