//! Reads one server's entry as a whole: applies the defaults, and checks its keys together.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Arc;

use super::entry_checks::{check_connection, check_entry};
use super::read::node::{Entry, Node};
use super::read::reader::{Context, Setting};
use super::read::template::Template;
use super::read::variables::{Mode, Variables};
use super::server::connection::ConnectionKeys;
use super::server::defaults::with_defaults;
use super::server::{Draft, Prefix};
use super::{
    ConnectionConfig, EntryStatus, Origin, Program, Redactor, Sandbox, ServerConfig, Settings,
    Summary,
};
use crate::platform::files::real_path;

impl ServerConfig {
    /// Reads an entry in the native shape. Problems are added to `context`, and any error makes the
    /// entry `Broken`.
    pub(super) fn read(
        entry: &Entry,
        origin: Origin,
        settings: &Settings,
        context: &mut Context,
    ) -> Self {
        context.variables.has_used_workspace_folder = false;
        let node = with_defaults(entry, origin, &settings.defaults, context);
        let enabled = node
            .get("enabled")
            .and_then(|node| bool::read(node, context).ok())
            .unwrap_or(true);
        let unusable_before = context.variables.sources.unusable();
        let is_disabled_in_file = !enabled && origin == Origin::File;
        let Draft {
            config,
            mut connection,
            prefix,
        } = read_draft(&node, is_disabled_in_file, context);
        // Only a sandbox keeps one tenant's server out of another's workspace.
        if let Some(program) = &mut connection.program
            && node.get("sandbox").is_none()
            && settings.workspaces.is_some()
            && settings.auth.has_tenants()
        {
            program.sandbox = Some(Sandbox::default());
        }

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
            check_connection(entry, &config, connection, settings, &secrets, context);
        }
        let program = connection.as_ref().ok().and_then(ConnectionConfig::program);
        let project_folder = program.and_then(|it| project_folder(it, &context.variables));
        // Without a window, the proxy's own folder counts.
        let is_in_project = context.variables.window.is_some()
            || std::env::current_dir().is_ok_and(|folder| config.serves_folder(&folder))
            || config.projects.is_none();
        let status = match (joined_errors(context), connection) {
            (Some(errors), _) => EntryStatus::Broken(errors),
            (None, Ok(connection)) if enabled && is_in_project => {
                EntryStatus::Enabled(Box::new(connection))
            }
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
            max_name_length: settings.max_tool_name_length,
            project_folder,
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

/// The folder of the proxy's that a program works on where its client would have given its own.
fn project_folder(program: &Program, variables: &Variables) -> Option<Arc<Path>> {
    let folder = if variables.has_used_workspace_folder {
        variables.workspace_folder.clone()
    } else if variables.window.is_none() && program.names_relative_folder() {
        std::env::current_dir().ok()?
    } else {
        return None;
    };
    Some(real_path(&folder).into())
}

/// All the errors in `context` as one message, or `None` if there are no errors.
fn joined_errors(context: &Context) -> Option<String> {
    let errors = context.problems.iter().filter(|problem| problem.is_error);
    let errors: Vec<&str> = errors.map(|problem| problem.message.as_str()).collect();
    (!errors.is_empty()).then(|| errors.join("; "))
}

fn summarize(keys: &ConnectionKeys, secrets: &Redactor) -> Summary {
    // It may be edited and sent back, so it is escaped, unless that could hide a secret from the mask.
    let show = |template: &Template| {
        let text = template.to_string();
        let masked = secrets.redact(&text);
        if masked == text {
            template.written()
        } else {
            masked
        }
    };
    let (program, remote) = (keys.program.as_ref(), keys.remote.as_ref());
    let urls = remote.iter().flat_map(|remote| &remote.addresses);
    let urls: Vec<_> = urls.map(|address| address.shown(secrets)).collect();
    Summary {
        kind: keys.type_name(),
        command: program.map(|program| show(&program.command)),
        args: program.iter().flat_map(|it| &it.args).map(show).collect(),
        url: urls.first().cloned(),
        urls,
    }
}
