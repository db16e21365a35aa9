//! The routes about the proxy as a whole: its condition, and its tools.

use http::HeaderName;
use serde_json::json;

use super::search::Search;
use super::{ApiResult, ok, read_count, read_query};
use crate::catalog::Route;
use crate::ops::Ops;
use crate::ops::report::ToolReport;
use crate::wire::ListKind;

const TOTAL_COUNT: HeaderName = HeaderName::from_static("x-total-count");

impl Ops {
    pub(super) fn show_status(&self) -> ApiResult {
        let settings = self.catalog.settings();
        let memory = self.pool.memory();
        let volume = *self.services.workspace_volume.lock();
        ok(&json!({
            "version": env!("CARGO_PKG_VERSION"),
            "configError": *self.services.config_error.lock(),
            "configWarnings": *self.services.config_warnings.lock(),
            "storeError": *self.services.store_error.lock(),
            "captureCalls": settings.capture_calls,
            "sessions": self.pool.places_taken(),
            "maxSessions": settings.max_sessions,
            "memoryBytes": memory.map(|memory| memory.used),
            "maxMemoryBytes": memory.and_then(|memory| memory.limit),
            "workspaceUsedRatio": volume.map(|it| it.ratio),
            "workspaceFreeBytes": volume.map(|it| it.free_bytes),
        }))
    }

    pub(super) async fn list_tools(&self, query: Option<&str>) -> ApiResult {
        let [server, search, offset, limit] =
            read_query(query, ["server", "search", "offset", "limit"])?;
        let offset = read_count("offset", offset)?.unwrap_or(0);
        let limit = read_count("limit", limit)?.unwrap_or(usize::MAX);
        let search = Search::new(search);
        let is_wanted = |route: &&Route| {
            server
                .as_deref()
                .is_none_or(|name| name == route.server.name())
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
