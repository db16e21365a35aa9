//! The server that the official conformance suite's scenarios describe, on rmcp and in both eras.
//!
//! `conformance-server` serves stdio, and `conformance-server PORT` Streamable HTTP on loopback. It prints
//! `reached NAME` on stderr for each tool, prompt or resource that a request really gets to.

// Roots, sampling and logging are deprecated, and the suite still tests them.
#![allow(deprecated)]

mod content;
mod questions;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rmcp::model::*;
use rmcp::service::{RequestContext, SubscriptionContext};
use rmcp::transport::streamable_http_server::StreamableHttpService;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::broadcast;

type Context = RequestContext<RoleServer>;
type Answer<T> = Result<T, ErrorData>;

const OTHER_TOOLS: [&str; 7] = [
    "test_tool_with_logging",
    "test_logging_tool",
    "test_tool_with_progress",
    "test_error_handling",
    "test_missing_capability",
    "test_trigger_tool_change",
    "test_trigger_prompt_change",
];

#[derive(Clone)]
struct Server {
    /// Each triggered change really adds a tool and a prompt, since a proxy passes on only real changes.
    added: Arc<AtomicUsize>,
    changes: broadcast::Sender<()>,
}

fn typed<T: DeserializeOwned>(value: Value) -> Answer<T> {
    serde_json::from_value(value)
        .map_err(|error| ErrorData::internal_error(error.to_string(), None))
}

fn is_modern(context: &Context) -> bool {
    context
        .protocol_version()
        .is_some_and(|version| !version.has_initialize())
}

impl Server {
    fn names<'a>(&self, fixed: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = String> {
        let added = (0..self.added.load(Ordering::SeqCst)).map(|number| format!("added_{number}"));
        fixed.into_iter().map(String::from).chain(added)
    }

    async fn act(&self, name: &str, context: &Context) -> Answer<Value> {
        match name {
            "test_error_handling" => {
                return Ok(
                    json!({"isError": true, "content": [content::text("It failed on purpose.")]}),
                );
            }
            "test_missing_capability" => questions::require(context, "sampling")?,
            "test_trigger_tool_change" | "test_trigger_prompt_change" => {
                self.added.fetch_add(1, Ordering::SeqCst);
                let _ = self.changes.send(());
            }
            "test_tool_with_progress" | "test_tool_with_logging" | "test_logging_tool" => {
                for (step, text) in [
                    "Tool execution started",
                    "Tool processing data",
                    "Tool execution completed",
                ]
                .iter()
                .enumerate()
                {
                    if let Some(token) = context.meta.get_progress_token() {
                        let _ = context
                            .peer
                            .notify_progress(typed(
                                json!({"progressToken": token, "progress": step * 50, "total": 100}),
                            )?)
                            .await;
                    }
                    if name.contains("logging")
                        && (!is_modern(context) || context.meta.log_level().is_some())
                    {
                        let _ = context
                            .peer
                            .notify_logging_message(typed(json!({"level": "info", "data": text}))?)
                            .await;
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
            _ => return Err(ErrorData::invalid_params("no such tool", None)),
        }
        Ok(json!({"content": [content::text("Done.")]}))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let changing = json!({"listChanged": true});
        let capabilities = json!({"tools": changing, "prompts": changing, "resources": {"subscribe": true}, "logging": {}, "completions": {}});
        ServerConfig::new(typed(capabilities).expect("the capabilities are valid"))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Answer<ListToolsResult> {
        let names = self.names(
            content::TOOLS
                .into_iter()
                .chain(questions::TOOLS)
                .chain(OTHER_TOOLS),
        );
        let tools: Vec<_> =
            names.map(|name| json!({"name": name, "description": name, "inputSchema": {"type": "object"}})).collect();
        Ok(ListToolsResult::with_all_items(typed(tools.into())?))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Answer<CallToolResponse> {
        eprintln!("reached {}", request.name);
        let result = match (
            content::tool(&request.name),
            questions::rounds(&request.name, &context),
        ) {
            (Some(content), _) => json!({"content": content}),
            (_, Some(rounds)) => match questions::ask(
                rounds,
                request.input_responses,
                request.request_state,
                &context,
            )
            .await?
            {
                Ok(answers) => {
                    json!({"content": [content::text(&format!("state-ok; the answers were {answers}"))]})
                }
                Err(more) => return Ok(CallToolResponse::InputRequired(more)),
            },
            (None, None) => self.act(&request.name, &context).await?,
        };
        Ok(CallToolResponse::Complete(typed(result)?))
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Answer<ListPromptsResult> {
        let names = self.names(content::PROMPTS.into_iter().chain([questions::PROMPT]));
        Ok(ListPromptsResult::with_all_items(typed(
            names
                .map(|name| json!({"name": name, "description": name}))
                .collect(),
        )?))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        context: Context,
    ) -> Answer<GetPromptResponse> {
        eprintln!("reached {}", request.name);
        let blocks = match questions::rounds(&request.name, &context) {
            Some(rounds) => {
                match questions::ask(
                    rounds,
                    request.input_responses,
                    request.request_state,
                    &context,
                )
                .await?
                {
                    Ok(answers) => vec![content::text(&answers.to_string())],
                    Err(more) => return Ok(GetPromptResponse::InputRequired(more)),
                }
            }
            None => content::prompt(&request.name, &request.arguments.unwrap_or_default().into()),
        };
        let messages: Vec<_> = blocks
            .iter()
            .map(|block| json!({"role": "user", "content": block}))
            .collect();
        Ok(GetPromptResponse::Complete(typed(
            json!({"messages": messages}),
        )?))
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Answer<ListResourcesResult> {
        let resources =
            content::RESOURCES.map(|uri| json!({"uri": uri, "name": uri, "description": uri}));
        Ok(ListResourcesResult::with_all_items(typed(json!(
            resources
        ))?))
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Answer<ListResourceTemplatesResult> {
        Ok(ListResourceTemplatesResult::with_all_items(typed(
            json!([{"uriTemplate": "test://template/{id}/data", "name": "data"}]),
        )?))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: Context,
    ) -> Answer<ReadResourceResponse> {
        eprintln!("reached {}", request.uri);
        let missing = || {
            ErrorData::resource_not_found("Resource not found", Some(json!({"uri": request.uri})))
        };
        Ok(ReadResourceResponse::Complete(typed(
            json!({"contents": [content::resource(&request.uri).ok_or_else(missing)?]}),
        )?))
    }

    async fn complete(&self, _: CompleteRequestParams, _: Context) -> Answer<CompleteResult> {
        eprintln!("reached completion");
        typed(json!({"completion": {"values": ["paris", "park"]}}))
    }

    async fn set_level(&self, _: SetLevelRequestParams, _: Context) -> Answer<()> {
        Ok(())
    }

    async fn subscribe(&self, request: SubscribeRequestParams, _: Context) -> Answer<()> {
        eprintln!("reached {}", request.uri);
        Ok(())
    }

    async fn unsubscribe(&self, _: UnsubscribeRequestParams, _: Context) -> Answer<()> {
        Ok(())
    }

    async fn on_initialized(&self, context: rmcp::service::NotificationContext<RoleServer>) {
        let mut changes = self.changes.subscribe();
        tokio::spawn(async move {
            while changes.recv().await.is_ok()
                && context.peer.notify_tool_list_changed().await.is_ok()
            {
                let _ = context.peer.notify_prompt_list_changed().await;
            }
        });
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.supported_by(&self.get_info().capabilities))
    }

    async fn listen(&self, context: SubscriptionContext) -> Answer<()> {
        context
            .accepted()
            .resource_subscriptions
            .iter()
            .flatten()
            .for_each(|uri| eprintln!("reached {uri}"));
        let mut changes = self.changes.subscribe();
        loop {
            tokio::select! {
                () = context.cancelled() => return Ok(()),
                _ = changes.recv() => drop((context.sink().notify_tool_list_changed().await, context.sink().notify_prompt_list_changed().await)),
            }
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server {
        added: Arc::default(),
        changes: broadcast::Sender::new(16),
    };
    let Some(port) = std::env::args().nth(1) else {
        server
            .serve(rmcp::transport::stdio())
            .await?
            .waiting()
            .await?;
        return Ok(());
    };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    println!("{}", listener.local_addr()?.port());
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::<LocalSessionManager>::default(),
        Default::default(),
    );
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let service = TowerToHyperService::new(service.clone());
        tokio::spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(socket), service),
        );
    }
}
