//! `search_tools`, which the proxy answers by itself in a profile with `search`.

use std::sync::Arc;

use serde_json::json;

use super::authorize::check_rate;
use super::paginate::is_longer;
use crate::catalog::{Route, View};
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, clipped};
use crate::wire::era::{self, STRUCTURED_CONTENT};
use crate::wire::{Json, ListKind, Object, RpcError};

const DEFAULT_LIMIT: usize = 5;
const MAX_LIMIT: usize = 50;
const MAX_SUMMARY_CHARS: usize = 160;

struct Search<'a> {
    request: &'a RequestContext,
    view: &'a Arc<View>,
    server: Option<&'a str>,
    offset: usize,
    limit: Option<usize>,
}

pub async fn answer(request: &RequestContext, arguments: Object) -> Result<Object, CallError> {
    let query = arguments.str("query");
    let server = arguments.str("server").filter(|server| !server.is_empty());
    if query.is_none() && server.is_none() {
        return Err(RpcError::invalid_params(
            "search_tools needs a query or a server, as a string.",
        )
        .into());
    }
    check_rate(request)?;
    let count = |key| arguments.decode::<f64>(key).map(|count| count as usize);
    let bindings = request.bind_all().await;
    let search = Search {
        request,
        view: &bindings.view_for_listing(ListKind::Tools, None).await,
        server: server.as_deref(),
        offset: count("offset").unwrap_or(0),
        limit: count("limit").map(|limit| limit.clamp(1, MAX_LIMIT)),
    };
    let found = match query.filter(|query| !query.trim().is_empty()) {
        Some(query) => search.by_query(&query).await,
        None => search.list(),
    };
    let found = found.to_json();
    Ok(era::text_result(found.text()).with(STRUCTURED_CONTENT, found))
}

impl Search<'_> {
    fn includes(&self, route: &Route) -> bool {
        self.server.is_none_or(|name| name == route.server.name())
            && self.request.caller.may_see_tool(route)
            && !route.item.app.is_for_pages_only
    }

    async fn by_query(&self, query: &str) -> Object {
        let ranked = self.request.relay.catalog.search(self.view, query).await;
        let included = ranked.filter(|route| self.includes(route));
        let page = included
            .skip(self.offset)
            .take(self.limit.unwrap_or(DEFAULT_LIMIT));
        let mut tools: Vec<&Route> = page.collect();
        if tools.is_empty() {
            return self.nothing_found();
        }
        let with_tools = |tools: &[&Route]| {
            let definitions = tools.iter().map(|route| &route.item.definition);
            Object::default().with("tools", Json::array(definitions))
        };
        let mut found = with_tools(&tools);
        // Fewer whole definitions serve better than a page that ends in the middle of one.
        let limit = self.view.profile.max_result_chars.unwrap_or(usize::MAX);
        while tools.len() > 1 && is_longer(found.to_json().text(), limit) {
            tools.pop();
            let hint = format!("More follow from offset {}.", self.offset + tools.len());
            found = with_tools(&tools).with("hint", hint.as_str());
        }
        let RequestContext { relay, caller, .. } = self.request;
        relay
            .shown_tools
            .told(&caller.id, tools.iter().map(|it| &*it.item));
        found
    }

    /// Whole definitions of all of a server's tools are what search is there to spare the model.
    fn list(&self) -> Object {
        let routes = self.view.routes(ListKind::Tools);
        let mut rest = routes
            .filter(|route| self.includes(route))
            .skip(self.offset);
        let page = rest.by_ref().take(self.limit.unwrap_or(MAX_LIMIT));
        let summaries: Vec<Json> = page.map(summary).collect();
        if summaries.is_empty() {
            return self.nothing_found();
        }
        let mut hint =
            String::from("For a tool's full definition, search with its name as the query.");
        if let more @ 1.. = rest.count() {
            hint += &format!(
                " {more} more follow from offset {}.",
                self.offset + summaries.len()
            );
        }
        Object::default()
            .with("tools", Json::array(&summaries))
            .with("hint", hint.as_str())
    }

    fn nothing_found(&self) -> Object {
        let mut hint = match self.server {
            Some(name) if self.view.server(name).is_none() => {
                format!("There is no server {:?}.", clipped(name))
            }
            _ => String::from(
                "No tool matches. Try other or fewer words, such as the action and the kind of thing, or give only a \
                 server to list its tools.",
            ),
        };
        for server in &self.view.servers {
            if server.config.is_enabled() && !server.is_listed() {
                hint += &format!(
                    " The server {:?} is unavailable, so its tools are not known.",
                    server.name()
                );
            }
        }
        hint += "\n";
        hint += &self
            .view
            .describe_servers(self.request.caller.tool_filter.as_deref());
        Object::default()
            .with("tools", Json::literal("[]"))
            .with("hint", hint.as_str())
    }
}

/// A tool's name, and the start of its description.
fn summary(tool: &Route) -> Json {
    let definition = tool.item.definition.object().unwrap_or_default();
    let description = definition.str("description").unwrap_or_default();
    let first_line = description.trim().lines().next().unwrap_or_default();
    let start: String = first_line.chars().take(MAX_SUMMARY_CHARS).collect();
    Json::of(&json!({"name": tool.item.name, "description": start}))
}
