//! The checks of an entry's keys against each other and against the proxy's settings.

use super::read::node::Entry;
use super::read::reader::Context;
use super::read::template::{CallerVariable, Template};
use super::{
    ConnectionConfig, Isolation, OAuth, OnReset, Redactor, Resource, ServerConfig, Settings,
};

pub(super) fn check_connection(
    entry: &Entry,
    config: &ServerConfig,
    connection: &ConnectionConfig,
    settings: &Settings,
    secrets: &Redactor,
    context: &mut Context,
) {
    check_warm(entry, config, connection, context);
    if connection.is_stateless && config.on_reset == OnReset::Refuse {
        let message = "`onReset` does nothing with `stateless`, which has no state to lose";
        context.warn(entry.at, message);
    }
    check_caller_variables(entry, connection, settings, context);
    check_oauth(entry, connection, settings, context);
    check_sandbox(entry, connection, settings, secrets, context);
}

/// Reports an invalid server name, and a forwarded header that would leak the proxy's credential.
pub(super) fn check_entry(
    entry: &Entry,
    config: &ServerConfig,
    settings: &Settings,
    context: &mut Context,
) {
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
    let is_stored = |variable: &CallerVariable| {
        matches!(
            variable,
            CallerVariable::Secret(_) | CallerVariable::File(_)
        )
    };
    let has_users_credentials = connection.caller_variables.iter().any(is_stored)
        || connection.oauth().is_some_and(OAuth::has_user_sign_in);
    if has_users_credentials && !settings.auth.is_on() && !settings.checks_client_certificates() {
        context.warn(entry.at, "without `sidecar.auth`, any client can name any user, and so call with that user's credentials");
    }
    if let Some(program) = connection.program()
        && let Some(secret) = program
            .args
            .iter()
            .flat_map(Template::caller_variables)
            .find(|variable| variable.is_secret())
    {
        context.warn(entry.at, format!("args: every process on the machine can read {secret} there, even from a sandbox; pass it in `env`"));
    }
}

fn check_sandbox(
    entry: &Entry,
    connection: &ConnectionConfig,
    settings: &Settings,
    secrets: &Redactor,
    context: &mut Context,
) {
    let Some(program) = connection.program() else {
        return;
    };
    let Some(sandbox) = &program.sandbox else {
        return;
    };
    let reaches_proxy = sandbox.ports.as_ref().is_none_or(|ports| !ports.is_empty());
    if reaches_proxy && !settings.auth.is_on() && !settings.checks_client_certificates() {
        context.warn(entry.at, "sandbox: without `sidecar.auth`, the server can call the proxy as any user; set `auth`, or `network: false`");
    }
    let has_secret = |arg: &Template| {
        arg.as_text()
            .is_some_and(|text| secrets.redact(text) != text)
    };
    if program.args.iter().any(has_secret) {
        context.warn(entry.at, "args: every process on the machine can read a secret there, even from a sandbox; pass it in `env`");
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
    if oauth.grant.exchanges_jwt() && settings.auth.jwt.is_none() {
        context.error(
            entry.at,
            "oauth.grant: it exchanges a caller's JWT, so it needs `sidecar.auth.jwt`",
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
    let mut templates = remote.addresses.iter().flat_map(|it| &it.template);
    let path_varies = templates.any(|url| !url.fixed_start().contains('?'));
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
    if connection.isolation == Isolation::Shared && !connection.is_stateless_program() {
        context.warn(
            entry.at,
            "`warm` does nothing with `isolation: shared`, which has just one session",
        );
    } else if connection.is_template {
        context.error(entry.at, "warm: each session has its caller's own values, so none can be started ahead; set `warm` to 0");
    } else if connection.workspaces().is_some() {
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
