//! The routes about the proxy as a whole: its condition, and its tools.

use http::HeaderName;
use serde::Serialize;

use super::search::Search;
use super::{ApiRequest, ApiResult, Query, ok};
use crate::catalog::Route;
use crate::ops::Ops;
use crate::ops::report::ToolReport;
use crate::wire::ListKind;

const TOTAL_COUNT: HeaderName = HeaderName::from_static("x-total-count");

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    version: &'static str,
    /// Why the config file was not reloaded. The last good one goes on serving.
    config_error: Option<String>,
    /// What is ignored of the config in use, or hidden by it.
    config_warnings: Vec<String>,
    store_error: Option<String>,
    capture_calls: bool,
    /// How many count under `maxSessions`.
    sessions: usize,
    max_sessions: usize,
    memory_bytes: Option<u64>,
    max_memory_bytes: Option<u64>,
    /// The larger of the used shares of the workspace volume's bytes and inodes.
    workspace_used_ratio: Option<f64>,
    workspace_free_bytes: Option<u64>,
}

impl Ops {
    pub(super) async fn show_status(&self, _: &ApiRequest) -> ApiResult {
        let settings = self.catalog.settings();
        let memory = self.pool.memory();
        let volume = *self.services.workspace_volume.lock();
        ok(&Status {
            version: env!("CARGO_PKG_VERSION"),
            config_error: self.services.config_error.lock().clone(),
            config_warnings: self.services.config_warnings.lock().clone(),
            store_error: self.services.store_error.lock().clone(),
            capture_calls: settings.capture_calls,
            sessions: self.pool.places_taken(),
            max_sessions: settings.max_sessions,
            memory_bytes: memory.map(|memory| memory.used),
            max_memory_bytes: memory.and_then(|memory| memory.limit),
            workspace_used_ratio: volume.map(|it| it.ratio),
            workspace_free_bytes: volume.map(|it| it.free_bytes),
        })
    }

    pub(super) async fn list_tools(&self, request: &ApiRequest) -> ApiResult {
        let offset = request.count(Query::Offset)?.unwrap_or(0);
        let limit = request.count(Query::Limit)?.unwrap_or(usize::MAX);
        let search = Search::new(request.query(Query::Search));
        let is_wanted = |route: &&Route| {
            request.selects(&[(Query::Server, route.server.name())])
                && search.matches(|| searched_text(route))
        };
        let view = self.catalog.snapshot().shared_view().await;
        let routes: Vec<_> = view.routes(ListKind::Tools).filter(is_wanted).collect();
        let page = routes.iter().skip(offset).take(limit);
        let mut response = ok(&Vec::from_iter(page.map(|route| ToolReport::from(*route))))?;
        response
            .headers_mut()
            .insert(TOTAL_COUNT, routes.len().into());
        Ok(response)
    }
}

fn searched_text(Route { item, .. }: &Route) -> String {
    let definition = item.definition.object().unwrap_or_default();
    format!(
        "{}\n{}",
        item.name,
        definition.str("description").unwrap_or_default()
    )
}
