//! Serves one connection to the background proxy's socket: a window, or a command.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot, watch};

use super::Proxy;
use super::reloader::Arrival;
use crate::auth::is_same_secret;
use crate::background::protocol::{
    self, Build, ControlReply, ControlRequest, Greeting, Visitor, WindowStatus,
};
use crate::caller::{DEFAULT, Window};
use crate::catalog::{Demand, Snapshot};
use crate::config::Secret;
use crate::frontend::{self, Frontend};
use crate::ops::report::Findings;
use crate::platform::local_socket;
use crate::relay::{Client, TransportInfo};
use crate::wire::Json;

/// A greeting holds a whole environment, which Linux limits to about half of this.
const MAX_GREETING_BYTES: u64 = 4 << 20;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

type Stream = BufReader<local_socket::Stream>;

pub struct ReceptionInputs {
    pub proxy: Proxy,
    pub frontend: Arc<Frontend>,
    pub arrivals: mpsc::Sender<Arrival>,
    pub config: PathBuf,
    pub page: SocketAddr,
    pub admin_token: Secret,
    /// What each greeting must have.
    pub token: Secret,
}

pub struct Reception {
    inputs: ReceptionInputs,
    build: Build,
    windows: watch::Sender<Vec<AttachedWindow>>,
}

pub struct AttachedWindow {
    pub id: u128,
    pub status: WindowStatus,
}

/// A window's stay. Its sessions end when this is dropped.
struct Visit<'a> {
    reception: &'a Reception,
    client: Arc<Client>,
    demand: Arc<Demand>,
}

impl Reception {
    pub fn new(inputs: ReceptionInputs) -> Arc<Self> {
        Arc::new(Self {
            inputs,
            build: Build::own(),
            windows: watch::Sender::default(),
        })
    }

    pub fn windows(&self) -> watch::Receiver<Vec<AttachedWindow>> {
        self.windows.subscribe()
    }

    pub async fn serve(self: Arc<Self>, stream: local_socket::Stream) {
        if let Err(error) = self.answer(BufReader::new(stream)).await {
            tracing::debug!("a connection has ended: {error}");
        }
    }

    async fn answer(&self, mut stream: Stream) -> io::Result<()> {
        let mut line = String::new();
        let mut limited = (&mut stream).take(MAX_GREETING_BYTES);
        tokio::time::timeout(GREETING_TIMEOUT, limited.read_line(&mut line)).await??;
        let Ok(greeting) = serde_json::from_str::<Greeting>(&line) else {
            let reason =
                "The background proxy is too old for this request; run `mcp-sidecar stop`.";
            return send(&mut stream, &ControlReply::Refused(reason.into())).await;
        };
        drop(line);
        if !is_same_secret(&greeting.token, self.inputs.token.expose()) {
            return Ok(());
        }
        let draining = &self.inputs.proxy.services.draining;
        match greeting.request {
            ControlRequest::Attach(visitor)
                if !visitor.is_guest
                    && greeting.build > self.build
                    && self.windows.borrow().is_empty() =>
            {
                tracing::info!("a newer binary takes over");
                draining.cancel();
                send(&mut stream, &ControlReply::Retiring).await
            }
            ControlRequest::Attach(visitor) => self.attach(visitor, stream).await,
            ControlRequest::Tools(visitor) => {
                send(&mut stream, &self.list_tools(visitor).await?).await
            }
            ControlRequest::Status => {
                let status = self.inputs.status(&self.windows.borrow());
                send(&mut stream, &ControlReply::Status(Box::new(status))).await
            }
            ControlRequest::Stop => {
                draining.cancel();
                send(&mut stream, &ControlReply::Stopping).await?;
                // The socket stays open until the process ends, which is what the command waits for.
                std::mem::forget(stream);
                Ok(())
            }
        }
    }

    async fn attach(&self, visitor: Visitor, mut stream: Stream) -> io::Result<()> {
        let visit = self.admit(visitor).await?;
        let searches = match visit.snapshot() {
            Ok(snapshot) => snapshot.profile.search,
            Err(reason) => {
                return send(&mut stream, &ControlReply::Refused(reason.to_string())).await;
            }
        };
        send(&mut stream, &ControlReply::Attached { searches }).await?;

        let Proxy {
            services, relay, ..
        } = &self.inputs.proxy;
        let transport = TransportInfo {
            only_server: visit.demand.only_server.clone(),
            window: Some(visit.demand.window.clone()),
            ..TransportInfo::local(visit.demand.profile.clone(), visit.client.clone())
        };
        let input_ended = services.draining.child_token();
        let serving = frontend::stdio::serve(
            self.inputs.frontend.clone(),
            visit.client.clone(),
            transport,
            stream,
            &input_ended,
        );
        // A shim closes its end only when it exits, so nobody is left to read the replies.
        let cancelling = async {
            input_ended.cancelled().await;
            if !services.draining.is_cancelled() {
                relay.disconnect_client(&visit.client);
            }
        };
        tokio::join!(serving, cancelling);
        Ok(())
    }

    /// Returns once the window's servers are in the catalog.
    async fn admit(&self, visitor: Visitor) -> io::Result<Visit<'_>> {
        let Proxy { relay, catalog, .. } = &self.inputs.proxy;
        let client = relay.clients.connect();
        let status = WindowStatus {
            pid: visitor.pid,
            folder: visitor.folder.clone(),
            profile: visitor.profile.unwrap_or(DEFAULT.into()),
            server: visitor.server,
        };
        let window = Window {
            id: client.id,
            lasting_id: visitor.id,
            folder: visitor.folder.into(),
            environment: visitor.environment,
            is_guest: visitor.is_guest,
        };
        let demand = Arc::new(Demand {
            window: Arc::new(window),
            profile: status.profile.as_str().into(),
            only_server: status.server.as_deref().map(Arc::from),
        });
        tracing::info!(pid = status.pid, folder = ?status.folder, server = status.server, "a window has attached");
        self.windows.send_modify(|windows| {
            windows.push(AttachedWindow {
                id: client.id,
                status,
            })
        });
        let visit = Visit {
            reception: self,
            client,
            demand: demand.clone(),
        };

        catalog.attach(demand.clone());
        let (done, is_done) = oneshot::channel();
        let _ = self.inputs.arrivals.send(Arrival { demand, done }).await;
        is_done.await.map_err(io::Error::other)?;
        // A new window is what a developer opens to try a server that she has just edited.
        if let Ok(snapshot) = visit.snapshot() {
            let instances = snapshot.entries.iter().flat_map(|entry| entry.instance());
            join_all(instances.map(|instance| instance.check_program())).await;
        }
        Ok(visit)
    }

    async fn list_tools(&self, visitor: Visitor) -> io::Result<ControlReply> {
        let visit = self.admit(visitor).await?;
        let snapshot = match visit.snapshot() {
            Ok(snapshot) => snapshot,
            Err(reason) => return Ok(ControlReply::Refused(reason.to_string())),
        };
        let entries = snapshot.entries.iter();
        join_all(entries.map(|it| it.wait_for_pending_listing())).await;
        let view = snapshot.shared_view().await;
        let findings = Findings::of(&snapshot, &view);
        Ok(ControlReply::Tools(Json::of(&findings)))
    }
}

#[derive(Debug, thiserror::Error)]
enum NothingToServe<'a> {
    #[error("There is no profile {profile:?} in {config}.")]
    NoProfile { config: &'a Path, profile: &'a str },
    #[error(
        "{config} has no server {name:?} for the profile {profile:?} in {folder}. If its entry has \
         `projects`, this folder must be among them."
    )]
    NoServer {
        config: &'a Path,
        profile: &'a str,
        name: &'a str,
        folder: &'a Path,
    },
}

impl Visit<'_> {
    /// What the window is served.
    fn snapshot(&self) -> Result<Arc<Snapshot>, NothingToServe<'_>> {
        let Demand {
            window,
            profile,
            only_server,
        } = &*self.demand;
        let ReceptionInputs { proxy, config, .. } = &self.reception.inputs;
        let snapshot = proxy.catalog.snapshot_of_window(window.id);
        let snapshot = snapshot.ok_or(NothingToServe::NoProfile { config, profile })?;
        match only_server {
            Some(name) if snapshot.entry(name).is_none() => Err(NothingToServe::NoServer {
                config,
                profile,
                name,
                folder: &window.folder,
            }),
            _ => Ok(snapshot),
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let Proxy { relay, catalog, .. } = &self.reception.inputs.proxy;
        let windows = &self.reception.windows;
        windows.send_modify(|windows| windows.retain(|window| window.id != self.client.id));
        relay.disconnect_client(&self.client);
        catalog.detach(self.client.id);
    }
}

async fn send(stream: &mut Stream, reply: &ControlReply) -> io::Result<()> {
    stream.write_all(&protocol::encode_line(reply)?).await
}
