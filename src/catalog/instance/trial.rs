//! Opens a connection from a server's installed package, and tries a new install on the way.
//!
//! A trial is a session like any other, with its caller's own arguments and secrets. A new tree
//! is blamed only if the old one then works, since the fault may as well be the entry's.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Instance;
use crate::backend::{self, ConnectOptions, Launch, RequestOptions, ServerConnection};
use crate::catalog::served::listing;
use crate::clock;
use crate::install::{Package, Plan, Trial};
use crate::wire::{Failure, ListKind};

/// Offline, a launcher takes a minute to fail, and the tree's own failure shouldn't wait for that.
const LAUNCHER_PATIENCE: Duration = Duration::from_secs(15);

fn package_of(launch: &Launch) -> Option<(&Arc<Package>, Option<&Path>)> {
    let command = launch.command()?;
    Some((command.package.as_ref()?, command.cwd.as_deref()))
}

impl Instance {
    pub(in crate::catalog) async fn install_once(launch: &Launch) {
        if let Some((package, cwd)) = package_of(launch) {
            package.install_once(cwd).await;
        }
    }

    /// Returns the connection, and a time at which it had the server's current version.
    pub(super) async fn connect(
        &self,
        options: &ConnectOptions,
    ) -> Result<(ServerConnection, Instant), Failure> {
        let (connector, began) = (&self.upstream.connector, Instant::now());
        let Some((package, cwd)) = package_of(&options.launch) else {
            return Ok((backend::connect(connector, options).await?, began));
        };
        let Plan {
            trial,
            tree,
            interim,
        } = package.plan(cwd).await;
        // The drain has cut the install short, and a launcher would begin it all over.
        let is_draining = self.upstream.context.services.draining.is_cancelled();
        if is_draining && package.awaits_first_install() {
            return Err(Failure::unavailable("the proxy is shutting down"));
        }
        let installed = ConnectOptions {
            interim,
            ..options.running(tree.clone())
        };
        if let Some(trial) = trial {
            return Box::pin(self.connect_on_trial(&installed, package, trial)).await;
        }
        let failure = match backend::connect(connector, &installed).await {
            Ok(connection) => return Ok((connection, began)),
            Err(failure) => failure,
        };
        // The tree may be damaged, or built for a runtime that has been replaced.
        if let Some(tree) = tree
            && package.may_run_launcher(&tree).await
            && let Ok(Ok(connection)) =
                clock::timeout(LAUNCHER_PATIENCE, backend::connect(connector, options)).await
        {
            package.discard(&tree, &failure.cause).await;
            self.check_program().await;
            return Ok((connection, Instant::now()));
        }
        Err(failure)
    }

    async fn connect_on_trial(
        &self,
        options: &ConnectOptions,
        package: &Arc<Package>,
        trial: Trial,
    ) -> Result<(ServerConnection, Instant), Failure> {
        let (connector, began) = (&self.upstream.connector, Instant::now());
        let new = options.running(Some(trial.tree.clone()));
        let trying = async {
            let connection = backend::connect(connector, &new).await?;
            self.list_tools(&connection, options).await?;
            Ok(connection)
        };
        // The old tree must have time left to start.
        let limit = match options.tree {
            Some(_) => options.timeout / 2,
            None => options.timeout,
        };
        let limit = limit.min(trial.patience);
        let too_slow = |_| Failure::unavailable(format!("it listed no tools within {limit:.1?}"));
        let tried = clock::timeout(limit, trying).await.map_err(too_slow);
        let failure = match tried.flatten() {
            Ok(connection) => {
                package.accept(&trial, began.elapsed()).await;
                self.check_program().await;
                return Ok((connection, Instant::now()));
            }
            Err(failure) => failure,
        };
        let connection = backend::connect(connector, options).await?;
        if self.list_tools(&connection, options).await.is_ok() {
            package.reject(&trial, failure.cause).await;
            self.check_program().await;
        }
        Ok((connection, Instant::now()))
    }

    async fn list_tools(
        &self,
        connection: &ServerConnection,
        options: &ConnectOptions,
    ) -> Result<(), Failure> {
        let request = RequestOptions {
            access: options.access.as_ref(),
            ..RequestOptions::default()
        };
        let kinds = [ListKind::Tools];
        let read = listing::read(connection, &kinds, true, request, options.timeout).await;
        let masked = read.map_err(|error| error.map_cause(|it| connection.redact(request, it)));
        masked.map(drop).map_err(|error| error.into_failure())
    }
}
