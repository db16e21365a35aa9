//! Serves one connection to the background proxy's socket: a window, or a command.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot, watch};

use super::status::{AttachedWindow, Reporter};
use crate::app::Proxy;
use crate::app::reloader::Arrival;
use crate::auth::is_same_secret;
use crate::background::protocol::{
    self, Attachment, Build, ControlReply, ControlRequest, Greeting, WindowStatus,
};
use crate::caller::{DEFAULT, Window};
use crate::catalog::WindowSpec;
use crate::config::{Profile, Secret};
use crate::frontend::{self, Frontend};
use crate::ops::report::Findings;
use crate::platform::local_socket;
use crate::platform::process::Delegate;
use crate::relay::{Client, TransportInfo};
use crate::wire::{Hello, Json};

/// A greeting holds a whole environment, which Linux limits to about half of this.
const MAX_GREETING_BYTES: u64 = 4 << 20;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

type Stream = BufReader<local_socket::Stream>;

pub struct SocketServerInputs {
    pub proxy: Proxy,
    pub frontend: Arc<Frontend>,
    pub arrivals: mpsc::Sender<Arrival>,
    pub reporter: Reporter,
    /// What each greeting must have.
    pub token: Secret,
}

pub struct SocketServer {
    inputs: SocketServerInputs,
    build: Build,
    windows: watch::Sender<Vec<AttachedWindow>>,
}

/// An attached window. Its sessions end when this is dropped.
struct WindowGuard<'a> {
    server: &'a SocketServer,
    client: Arc<Client>,
    spec: Arc<WindowSpec>,
}

impl SocketServer {
    pub fn new(inputs: SocketServerInputs) -> Arc<Self> {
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
            let refusal = ControlReply::Refused(protocol::TOO_OLD.into());
            return send(&mut stream, &refusal).await;
        };
        drop(line);
        if !is_same_secret(&greeting.token, self.inputs.token.expose()) {
            return Ok(());
        }
        let draining = &self.inputs.proxy.services.draining;
        match greeting.request {
            ControlRequest::Attach(attachment)
                if !attachment.is_command
                    && greeting.build > self.build
                    && self.windows.borrow().is_empty() =>
            {
                tracing::info!("a newer binary takes over");
                draining.cancel();
                send(&mut stream, &ControlReply::Retiring).await
            }
            ControlRequest::Attach(attachment) => self.attach(attachment, stream).await,
            ControlRequest::Tools(attachment) => {
                let reply = self.list_tools(attachment, &mut stream).await?;
                send(&mut stream, &reply).await
            }
            ControlRequest::Status => {
                let status = self.inputs.reporter.status(&self.windows.borrow());
                send(&mut stream, &ControlReply::Status(Box::new(status))).await
            }
            ControlRequest::Restart(ref name) | ControlRequest::Update(ref name) => {
                let is_update = matches!(greeting.request, ControlRequest::Update(_));
                let outcomes = self
                    .inputs
                    .proxy
                    .catalog
                    .restart(name, is_update)
                    .await
                    .into_iter();
                let outcomes = outcomes.map(|it| it.map_err(|failure| failure.cause));
                send(&mut stream, &ControlReply::Restarted(outcomes.collect())).await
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

    async fn attach(&self, attachment: Attachment, mut stream: Stream) -> io::Result<()> {
        let guard = self.admit(attachment, &mut stream).await?;
        let searches = match guard.profile() {
            Ok(profile) => profile.search,
            Err(reason) => {
                return send(&mut stream, &ControlReply::Refused(reason.to_string())).await;
            }
        };
        send(&mut stream, &ControlReply::Attached { searches }).await?;

        let Proxy {
            services, relay, ..
        } = &self.inputs.proxy;
        let transport = TransportInfo {
            only_server: guard.spec.only_server.clone(),
            window: Some(guard.spec.window.clone()),
            ..TransportInfo::local(guard.spec.profile.clone(), guard.client.clone())
        };
        let input_ended = services.draining.child_token();
        let serving = frontend::stdio::serve(
            self.inputs.frontend.clone(),
            guard.client.clone(),
            transport,
            stream,
            &input_ended,
        );
        // A shim closes its end only when nobody is left to read the replies.
        let cancelling = async {
            input_ended.cancelled().await;
            if !services.draining.is_cancelled() {
                relay.disconnect_client(&guard.client);
            }
        };
        tokio::join!(serving, cancelling);
        // The guard's drop would cancel the window's detached calls.
        if services.draining.is_cancelled() {
            relay.work.wait().await;
        }
        Ok(())
    }

    /// Returns once the window's entries have been read.
    async fn admit(
        &self,
        attachment: Attachment,
        stream: &mut Stream,
    ) -> io::Result<WindowGuard<'_>> {
        let Proxy { relay, catalog, .. } = &self.inputs.proxy;
        let delegate = match attachment.starts_servers || attachment.wrapped.is_some() {
            true => Some(Delegate::appoint(stream.get_ref(), attachment.pid).await?),
            false => None,
        };
        let client = relay.clients.connect();
        let pid = attachment.pid;
        let spec = Arc::new(demand_of(attachment, client.id, delegate));
        let status = WindowStatus {
            pid,
            folder: spec.window.folder.to_path_buf(),
            profile: spec.profile.to_string(),
            server: spec.only_server.as_deref().map(String::from),
            client: None,
        };
        tracing::info!(pid, folder = ?status.folder, server = status.server, "a window has attached");
        self.windows.send_modify(|windows| {
            windows.push(AttachedWindow {
                id: client.id,
                status,
            })
        });
        let guard = WindowGuard {
            server: self,
            client,
            spec: spec.clone(),
        };

        catalog.attach(spec.clone());
        let (done, is_done) = oneshot::channel();
        let _ = self.inputs.arrivals.send(Arrival { spec, done }).await;
        // Its `envFile` may be a pipe that is never answered.
        tokio::select! {
            read = is_done => read.map_err(io::Error::other)?,
            Ok([]) = stream.fill_buf() => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        Ok(guard)
    }

    async fn list_tools(
        &self,
        attachment: Attachment,
        stream: &mut Stream,
    ) -> io::Result<ControlReply> {
        let guard = self.admit(attachment, stream).await?;
        if let Err(reason) = guard.profile() {
            return Ok(ControlReply::Refused(reason.to_string()));
        }
        let (catalog, id) = (&self.inputs.proxy.catalog, guard.client.id);
        catalog.introduce_window(id, &Hello::of_capabilities(&Json::EMPTY_OBJECT).into());
        let snapshot = catalog
            .snapshot_of_window(id)
            .ok_or(io::ErrorKind::NotFound)?;
        let entries = snapshot.entries.iter();
        join_all(entries.map(|it| it.wait_for_pending_listing())).await;
        let view = snapshot.shared_view().await;
        let findings = Findings::of(&snapshot, &view);
        Ok(ControlReply::Tools(Json::of(&findings)))
    }
}

fn demand_of(mut attachment: Attachment, id: u128, delegate: Option<Delegate>) -> WindowSpec {
    // The proxy starts a shared process, which must not be a way out of the window's sandbox.
    if let Some(wrapped) = &mut attachment.wrapped
        && !delegate.as_ref().is_some_and(|it| it.is_like_proxy)
    {
        wrapped.is_shared = Some(false);
    }
    let window = Window {
        id,
        lasting_id: attachment.id,
        account_name: format!("window {id}").into(),
        folder: attachment.folder.into(),
        environment: attachment.environment,
        is_command: attachment.is_command,
        detach_after: attachment.detach_after,
    };
    let wrapped_name = attachment.wrapped.as_ref().map(|it| it.name.clone());
    WindowSpec {
        window: Arc::new(window),
        profile: attachment.profile.as_deref().unwrap_or(DEFAULT).into(),
        only_server: wrapped_name.or(attachment.server).map(Arc::from),
        wrapped: attachment.wrapped,
        is_eager: attachment.is_eager,
        delegate: delegate.map(Arc::new),
        sources: Default::default(),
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

impl WindowGuard<'_> {
    /// The window's profile, if that has what the window asks for.
    fn profile(&self) -> Result<Profile, NothingToServe<'_>> {
        let WindowSpec {
            window,
            profile,
            only_server,
            ..
        } = &*self.spec;
        let Reporter { proxy, config, .. } = &self.server.inputs.reporter;
        let found = proxy.catalog.settings().profiles.get(profile).cloned();
        let found = found.ok_or(NothingToServe::NoProfile { config, profile })?;
        let is_served =
            |name| found.includes(name) && proxy.catalog.has_for_window(window.id, name);
        match only_server {
            Some(name) if !is_served(name) => Err(NothingToServe::NoServer {
                config,
                profile,
                name,
                folder: &window.folder,
            }),
            _ => Ok(found),
        }
    }
}

impl Drop for WindowGuard<'_> {
    fn drop(&mut self) {
        let Proxy { relay, catalog, .. } = &self.server.inputs.proxy;
        let SocketServer {
            windows, inputs, ..
        } = self.server;
        windows.send_modify(|windows| {
            for leaving in windows.extract_if(.., |window| window.id == self.client.id) {
                inputs.reporter.remember_failed_starts(&leaving);
            }
        });
        relay.disconnect_client(&self.client);
        catalog.detach(self.client.id);
    }
}

async fn send(stream: &mut Stream, reply: &ControlReply) -> io::Result<()> {
    stream.write_all(&protocol::encode_line(reply)?).await
}
