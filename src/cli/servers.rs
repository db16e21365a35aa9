//! Finds the servers and profiles that a command names, and runs it with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Exit;
use crate::app::{Proxy, Setup};
use crate::catalog::SavedLists;
use crate::config::ServerConfig;
use crate::platform::signals::StopSignals;
use crate::pool::SoleClient;

/// Connects to `servers` and runs `work`. The servers' processes are ended afterwards, even if the
/// user presses Ctrl-C.
pub async fn with_servers(
    setup: &Setup,
    servers: &[Arc<ServerConfig>],
    sole_client: Option<Arc<SoleClient>>,
    work: impl AsyncFnOnce(&Proxy) -> Result<(), Exit>,
) -> Result<(), Exit> {
    let mut signals = StopSignals::new()?;
    let proxy = Proxy::start(setup, sole_client).await?;
    proxy.catalog.start(servers, SavedLists::Ignore).await;
    let result = tokio::select! {
        result = work(&proxy) => result,
        () = signals.next() => Err(Exit::Failed("Interrupted.".into())),
    };
    proxy.shut_down().await;
    result
}

/// Looks up the named profile, or the default profile if no name is given.
pub fn find_profile(setup: &Setup, name: Option<&str>) -> Result<Arc<str>, Exit> {
    let profiles = &setup.config.settings.profiles;
    let name = name.unwrap_or(crate::caller::DEFAULT);
    let Some((profile_name, _)) = profiles.get_key_value(name) else {
        let known: BTreeSet<&str> = profiles.keys().map(|name| &**name).collect();
        return Err(unknown_name("profile", name, known));
    };
    Ok(profile_name.clone())
}

/// Looks up a server by name. A server that is disabled or has an invalid entry is an error.
pub async fn find_server(setup: &Setup, name: &str) -> Result<Arc<ServerConfig>, Exit> {
    let servers = setup.servers().await;
    let Some(server) = servers.iter().find(|server| server.name == name) else {
        let known = servers.iter().map(|server| server.name.as_str());
        return Err(unknown_name("server", name, known));
    };
    if server.connection().is_none() {
        let reason = server.error().unwrap_or("it is disabled");
        return Err(Exit::Misuse(format!(
            "The server {name:?} can't be used: {reason}."
        )));
    }
    Ok(server.clone())
}

/// The error for a profile or server that the config doesn't have.
fn unknown_name<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Exit {
    let known = known.into_iter().collect::<Vec<_>>().join(", ");
    Exit::Misuse(format!(
        "There is no {kind} {name:?}. The config has: {known}."
    ))
}
