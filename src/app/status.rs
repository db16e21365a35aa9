//! What the background proxy tells the `status` command.

use std::path::PathBuf;
use std::sync::Arc;

use super::Proxy;
use super::visits::{AttachedWindow, ReceptionInputs};
use crate::background::protocol::{FailedCall, ServerStatus, SessionStatus, Status};
use crate::catalog::{Entry, SessionInfo};
use crate::ops::report::CallReport;

const FAILURES_SHOWN: usize = 10;

impl ReceptionInputs {
    pub(super) fn status(&self, windows: &[AttachedWindow]) -> Status {
        let Proxy { catalog, pool, .. } = &self.proxy;
        let session_status = |session: SessionInfo| {
            let client = session.scope().and_then(|scope| scope.client);
            let owner = windows.iter().find(|window| Some(window.id) == client);
            SessionStatus {
                server: session.server.name().into(),
                pid: session.connection.and_then(|connection| connection.pid()),
                window: owner.map(|window| window.status.pid),
                folder: session.server.project().map(PathBuf::from),
                calls: session.calls,
            }
        };
        let server_status = |server: &Arc<Entry>| ServerStatus {
            name: server.name().into(),
            state: <&str>::from(server.state()).into(),
            tool_count: server.controls.metrics.tools.get() as usize,
            last_error: server.last_error(),
        };
        let mut sessions: Vec<_> = pool.sessions().into_iter().map(session_status).collect();
        sessions.sort_by_key(|it| (it.server.clone(), it.folder.clone(), it.window));
        let ids = windows.iter().map(|window| window.id);
        let of_windows = ids.filter_map(|id| catalog.snapshot_of_window(id));
        let snapshots: Vec<_> = of_windows.chain([catalog.snapshot()]).collect();
        let entries = snapshots.iter().flat_map(|snapshot| &snapshot.entries);
        let mut servers: Vec<_> = entries.map(server_status).collect();
        // Instances that fare alike are shown as one.
        let fate = |it: &ServerStatus| (it.name.clone(), it.state.clone(), it.last_error.clone());
        servers.sort_by_cached_key(fate);
        servers.dedup_by_key(|it| fate(it));
        let questions = self.proxy.relay.confirmations.waiting();
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            config: self.config.clone(),
            config_error: self.proxy.services.config_error.lock().clone(),
            page: format!("http://{}/", self.page),
            admin_token: self.admin_token.expose().into(),
            max_memory_bytes: pool.memory().and_then(|memory| memory.limit),
            windows: windows.iter().map(|window| window.status.clone()).collect(),
            servers,
            sessions,
            failures: self.latest_failures(),
            unconfirmed: questions.iter().map(|it| it.tool.clone()).collect(),
        }
    }

    fn latest_failures(&self) -> Vec<FailedCall> {
        let records = self.proxy.relay.calls.newest_first();
        let reports = records.iter().map(|record| CallReport::from(&**record));
        let describe = |report: CallReport| FailedCall {
            id: report.details.id,
            started_at: report.started_at,
            tool: report.details.tool,
            outcome: report.details.outcome.unwrap_or_default().into(),
            error: report.details.error,
        };
        reports
            .filter(CallReport::has_failed)
            .take(FAILURES_SHOWN)
            .map(describe)
            .collect()
    }
}
