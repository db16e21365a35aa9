//! Reads one server's entry as a whole: applies the defaults, and checks its keys together.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::connection::ConnectionKeys;
use super::defaults::with_defaults;
use super::node::{Entry, Node};
use super::reader::{Context, Setting};
use super::server::{Draft, Prefix};
use super::template::{CallerVariable, Template};
use super::variables::Mode;
use super::{
    ConnectionConfig, Endpoint, EntryStatus, Grant, Isolation, Origin, Redactor, Resource,
    ServerConfig, Settings, Summary,
};

impl ServerConfig {
    /// Reads an entry in the native shape. Problems are added to `context`, and any error makes the
    /// entry `Broken`.
    pub(super) fn read(
        entry: &Entry,
        origin: Origin,
        settings: &Settings,
        context: &mut Context,
    ) -> Self {
        let node = with_defaults(entry, origin, &settings.defaults, context);
        let enabled = node
            .get("enabled")
            .and_then(|node| bool::read(node, context).ok())
            .unwrap_or(true);
        let unusable_before = context.variables.sources.unusable();
        let is_disabled_in_file = !enabled && origin == Origin::File;
        let Draft {
            config,
            connection,
            prefix,
        } = read_draft(&node, is_disabled_in_file, context);

        let name = entry.key.trim();
        let secrets = std::mem::take(&mut context.variables.secrets);
        let summary = summarize(&connection, &secrets);
        check_entry(entry, &config, settings, context);
        let workspaces = settings.workspaces.as_ref();
        let connection = connection.finish(workspaces.map(|workspaces| &workspaces.layout));
        // An invalid key reads as absent, so after another error this reason could mislead.
        if let Err(reason) = &connection
            && !is_disabled_in_file
            && !context.problems.iter().any(|problem| problem.is_error)
        {
            context.error(entry.at, reason);
        }
        if let Ok(connection) = &connection {
            check_warm(entry, &config, connection, context);
            check_caller_variables(entry, connection, settings, context);
            check_oauth(entry, connection, settings, context);
        }
        let status = match (joined_errors(context), connection) {
            (Some(errors), _) => EntryStatus::Broken(errors),
            (None, Ok(connection)) if enabled => EntryStatus::Enabled(Box::new(connection)),
            (None, _) => EntryStatus::Disabled,
        };
        let prefix = match prefix {
            Prefix::Name => Some(name.into()),
            Prefix::None => None,
            Prefix::Custom(prefix) => Some(prefix),
        };
        let has_unusable_file = context.variables.sources.unusable() > unusable_before;
        let entry_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&node);
        let display_name = if config.display_name.is_empty() {
            name.into()
        } else {
            config.display_name.clone()
        };
        Self {
            name: name.into(),
            display_name,
            origin,
            status,
            summary,
            secrets,
            prefix,
            entry_hash,
            has_unusable_file,
            ..config
        }
    }
}

/// Reads an entry's keys, and leaves only that entry's secrets in `context`. With `skip_variables`,
/// variables stay as written, because a disabled entry needs none of them.
fn read_draft(node: &Node, skip_variables: bool, context: &mut Context) -> Draft {
    let outer_mode = context.variables.mode;
    let problems_before = context.problems.len();
    if skip_variables {
        context.variables.mode = Mode::Keep;
    }
    context.variables.secrets = Redactor::default();
    let draft = <Draft as Setting>::read(node, context).expect("it is a table");
    if context.variables.mode == Mode::Keep {
        // With its variables unresolved, a disabled entry's values can't be judged.
        context.problems.truncate(problems_before);
    }
    context.variables.mode = outer_mode;
    draft
}

/// Reports an invalid server name, and a forwarded header that would leak the proxy's credential.
fn check_entry(entry: &Entry, config: &ServerConfig, settings: &Settings, context: &mut Context) {
    let name = entry.key.trim();
    if name.is_empty() || name.contains(char::is_control) {
        context.error(
            entry.at,
            "a server's name must not be empty or have control characters",
        );
    }
    let forwards_authorization = config
        .forward_headers
        .iter()
        .any(|header| header.name == http::header::AUTHORIZATION);
    if settings.auth.is_on() && forwards_authorization {
        context.error(
            entry.at,
            "forwardHeaders: with `auth` on, Authorization holds the proxy's own credential",
        );
    }
}

fn check_caller_variables(
    entry: &Entry,
    connection: &ConnectionConfig,
    settings: &Settings,
    context: &mut Context,
) {
    let authorization = CallerVariable::Header(http::header::AUTHORIZATION);
    if settings.auth.is_on() && connection.caller_variables.contains(&authorization) {
        context.error(entry.at, "${header:Authorization}: with `auth` on, that header holds the proxy's own credential; have clients send another");
    }
    if let Endpoint::Program(program) = &connection.endpoint
        && let Some(secret) = program
            .args
            .iter()
            .flat_map(Template::caller_variables)
            .find(|variable| variable.is_secret())
    {
        context.warn(entry.at, format!("args: every process on the machine can read {secret} there, even from a sandbox; pass it in `env`"));
    }
}

fn check_oauth(
    entry: &Entry,
    connection: &ConnectionConfig,
    settings: &Settings,
    context: &mut Context,
) {
    let Some((remote, oauth)) = connection.remote().zip(connection.oauth()) else {
        return;
    };
    if oauth.has_user_sign_in() && settings.public_url.is_none() {
        context.error(
            entry.at,
            "oauth.perUser: set `sidecar.publicUrl` to where users' browsers reach the proxy",
        );
    }
    if oauth.grant == Grant::TokenExchange && settings.auth.jwt.is_none() {
        context.error(
            entry.at,
            "oauth.grant: token_exchange exchanges a caller's JWT, so it needs `sidecar.auth.jwt`",
        );
    }
    if oauth.per_user
        && remote
            .header_names()
            .any(|name| name == http::header::AUTHORIZATION)
    {
        context.error(
            entry.at,
            "headers: Authorization would be sent in place of each user's own token; remove it",
        );
    }
    let path_varies = remote
        .url_template
        .as_ref()
        .is_some_and(|url| !url.fixed_start().contains('?'));
    if path_varies && (oauth.token_url.is_none() || oauth.resource == Resource::Discovered) {
        context.error(entry.at, "oauth: nothing can be discovered at a path with variables; give the provider's URLs and `resource`");
    }
}

/// A warm session is started before its scope is known, so nothing in it may depend on the scope.
fn check_warm(
    entry: &Entry,
    config: &ServerConfig,
    connection: &ConnectionConfig,
    context: &mut Context,
) {
    if config.warm == 0 {
        return;
    }
    let has_workspace =
        matches!(&connection.endpoint, Endpoint::Program(program) if program.workspaces.is_some());
    if connection.isolation == Isolation::Shared {
        context.warn(
            entry.at,
            "`warm` does nothing with `isolation: shared`, which has just one session",
        );
    } else if connection.is_per_caller() {
        context.error(entry.at, "warm: each session has its caller's own values, so none can be started ahead; set `warm` to 0");
    } else if has_workspace {
        context.error(
            entry.at,
            "warm: each process runs in its scope's workspace, so none can be started ahead; \
             set `warm` to 0, and open sessions with POST /api/v1/sessions",
        );
    } else if connection.isolation == Isolation::Client {
        context.error(
            entry.at,
            "warm: with `isolation: client` the handshake depends on the client; set `warm` to 0",
        );
    }
}

/// All the errors in `context` as one message, or `None` if there are no errors.
fn joined_errors(context: &Context) -> Option<String> {
    let errors: Vec<&str> = context
        .problems
        .iter()
        .filter(|problem| problem.is_error)
        .map(|problem| problem.message.as_str())
        .collect();
    (!errors.is_empty()).then(|| errors.join("; "))
}

fn summarize(keys: &ConnectionKeys, secrets: &Redactor) -> Summary {
    let show = |template: &Template| secrets.redact(&template.to_string());
    Summary {
        kind: keys.type_name(),
        command: keys.program.as_ref().map(|program| show(&program.command)),
        args: keys
            .program
            .iter()
            .flat_map(|program| &program.args)
            .map(show)
            .collect(),
        url: keys
            .remote
            .as_ref()
            .map(|remote| secrets.redact_url(&remote.url)),
    }
}
