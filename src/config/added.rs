//! Reads the servers and the profiles that come through the admin API.

use std::sync::Arc;

use super::read::node::{Entry, Node, Value};
use super::read::reader::{Context, Setting, expected};
use super::read::variables::{Mode, Variables};
use super::server::OwningProfile;
use super::{Origin, Profile, ServerConfig, Settings};

const SERVERS_KEY: &str = "mcpServers";
const MAX_SERVERS_IN_A_PROFILE: usize = 100;

/// Why an entry from the admin API isn't accepted.
#[derive(Debug, thiserror::Error)]
pub enum ApiEntryError {
    #[error("{0}")]
    Invalid(String),
    #[error("command: the admin API may start programs only with `sidecar.adminMayRunCommands`")]
    Command,
}

/// A profile with servers of its own.
pub struct AddedProfile {
    pub profile: Profile,
    pub servers: Vec<Arc<ServerConfig>>,
}

/// An entry from the admin API may neither have unknown keys nor read the proxy's environment or files.
fn strict_context() -> Context {
    let mut context = Context::new(Variables {
        mode: Mode::CallerOnly,
        ..Variables::default()
    });
    context.strict = true;
    context
}

impl ServerConfig {
    /// Reads an entry that came through the admin API. An invalid entry gives a `Broken` server,
    /// along with the reason.
    pub fn from_api(
        name: &str,
        keys: &serde_json::Value,
        settings: &Settings,
    ) -> (Self, Option<ApiEntryError>) {
        let entry = Entry {
            key: name.into(),
            at: 0,
            node: keys.into(),
        };
        let mut context = strict_context();
        let mut allowed = entry.clone();
        if let Value::Table(entries) = &mut allowed.node.value {
            let forbidden = entries.extract_if(.., |entry| {
                (entry.is("envFile") || entry.is("inheritEnv")) && !entry.node.is_null()
            });
            for entry in forbidden {
                context.error(0, format!("{}: not allowed in the admin API", entry.key));
            }
        }
        let has_forbidden_command =
            entry.node.get("command").is_some() && !settings.admin_may_run_commands;
        if has_forbidden_command {
            context.error(0, ApiEntryError::Command.to_string());
        }
        let server = Self::read(&allowed, Origin::Api, settings, &mut context);
        let error = server.error().map(|reason| match has_forbidden_command {
            true => ApiEntryError::Command,
            false => ApiEntryError::Invalid(reason.into()),
        });
        (server, error)
    }
}

impl AddedProfile {
    /// Returns the profile and its first error. An invalid server is `Broken`, and a profile whose
    /// own keys are invalid has none of the proxy's servers.
    pub fn from_api(
        name: &str,
        keys: &serde_json::Value,
        settings: &Settings,
    ) -> (Self, Option<ApiEntryError>) {
        let all_keys = Node::from(keys);
        let all_keys = all_keys.entries().iter().cloned();
        let (lists, own_keys): (Vec<Entry>, _) = all_keys.partition(|it| it.is(SERVERS_KEY));
        let mut context = strict_context();
        let profile = <Profile as Setting>::read(&Node::table(own_keys), &mut context);
        let mut profile = profile.expect("it is a table");
        let lists = lists.iter().map(|list| &list.node);
        for list in lists.clone().filter(|it| !it.is_table() && !it.is_null()) {
            let expected = expected("an object of servers by name", list);
            context.error(0, format!("{SERVERS_KEY}: {expected}"));
        }
        let entries: Vec<&Entry> = lists.flat_map(Node::entries).collect();
        if entries.len() > MAX_SERVERS_IN_A_PROFILE {
            let limit = format!("a profile may have {MAX_SERVERS_IN_A_PROFILE} servers");
            context.error(0, format!("{SERVERS_KEY}: {limit}"));
        }
        let problem = context.problems.iter().find(|problem| problem.is_error);
        let mut first_error =
            problem.map(|problem| ApiEntryError::Invalid(problem.message.clone()));
        if first_error.is_some() {
            profile.servers = Some(Default::default());
        }

        let owner = OwningProfile {
            name: name.into(),
            tenant: profile.tenant.clone(),
        };
        let mut servers: Vec<Arc<ServerConfig>> = Vec::new();
        for entry in entries {
            let (mut server, mut error) =
                ServerConfig::from_api(&entry.key, &entry.node.to_json(), settings);
            server.profile = Some(owner.clone());
            if servers.iter().any(|other| other.name == server.name) {
                error = Some(ApiEntryError::Invalid(
                    "another server has this name".into(),
                ));
            } else {
                servers.push(Arc::new(server));
            }
            first_error = first_error.or(error.map(|error| error.within(&entry.key)));
        }
        (Self { profile, servers }, first_error)
    }
}

impl ApiEntryError {
    fn within(self, server: &str) -> Self {
        match self {
            Self::Invalid(reason) => {
                Self::Invalid(format!("{SERVERS_KEY}.{}: {reason}", server.escape_debug()))
            }
            Self::Command => Self::Command,
        }
    }
}
