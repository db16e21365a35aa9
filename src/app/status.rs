//! What the background proxy tells the `status` command.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Proxy;
use crate::background::protocol::{FailedCall, ServerStatus, SessionStatus, Status, WindowStatus};
use crate::catalog::{Entry, SessionInfo};
use crate::config::Secret;
use crate::ops::report::CallReport;

const FAILURES_SHOWN: usize = 10;

pub struct AttachedWindow {
    pub id: u128,
    pub status: WindowStatus,
}

impl Proxy {
    pub(super) fn status(
        &self,
        windows: &[AttachedWindow],
        config: &Path,
        page: SocketAddr,
        admin_token: &Secret,
    ) -> Status {
        let Proxy {
            catalog,
            pool,
            services,
            ..
        } = self;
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
        sessions.sort_by_key(|session| {
            (
                session.server.clone(),
                session.folder.clone(),
                session.window,
            )
        });
        let of_windows = windows
            .iter()
            .filter_map(|it| catalog.snapshot_of_window(it.id));
        let snapshots: Vec<_> = of_windows.chain([catalog.snapshot()]).collect();
        let entries = snapshots.iter().flat_map(|snapshot| &snapshot.entries);
        let mut servers: Vec<_> = entries.map(server_status).collect();
        servers.sort_by_cached_key(|it| (it.name.clone(), it.state.clone(), it.last_error.clone()));
        // Instances that fare alike are shown as one.
        servers.dedup_by(|one, other| {
            (&one.name, &one.state, &one.last_error)
                == (&other.name, &other.state, &other.last_error)
        });
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            config: config.into(),
            config_error: services.config_error.lock().clone(),
            page: format!("http://{page}/"),
            admin_token: admin_token.expose().into(),
            windows: windows.iter().map(|window| window.status.clone()).collect(),
            servers,
            sessions,
            failures: self.latest_failures(),
            unconfirmed: self.unconfirmed_tools(),
        }
    }

    fn unconfirmed_tools(&self) -> Vec<String> {
        let questions = self.relay.confirmations.waiting();
        questions
            .iter()
            .map(|question| question.tool.clone())
            .collect()
    }

    fn latest_failures(&self) -> Vec<FailedCall> {
        let records = self.relay.calls.newest_first();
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
