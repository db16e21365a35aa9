//! The entry of a command that `attach` stands in for. Its client has resolved all of it already.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::read::node::{Entry, Node};
use super::read::reader::Context;
use super::read::template::Template;
use super::read::variables::PUBLIC_VARIABLES;
use super::{Endpoint, EntryStatus, Origin, Program, Redactor, ServerConfig, Settings};
use crate::caller::Window;

const TIMEOUT_KEYS: [&str; 3] = ["connectTimeout", "callTimeout", "maxCallTime"];
/// The client has timeouts of its own, or has chosen to have none.
const NO_TIMEOUT: &str = "365days";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wrapped {
    pub name: String,
    pub program: String,
    pub args: Vec<String>,
    /// Whether the windows of one instance share a process. `None` leaves that to `defaults`.
    pub is_shared: Option<bool>,
}

impl Wrapped {
    pub(super) fn read(
        &self,
        window: &Window,
        settings: &Settings,
        context: &mut Context,
    ) -> ServerConfig {
        let entry = self.entry_without_command(settings);
        let mut server = ServerConfig::read(&entry, Origin::Window, settings, context);
        if let EntryStatus::Enabled(connection) = &mut server.status
            && let Endpoint::Program(program) = &mut connection.endpoint
        {
            self.fill_in(program, window);
        }
        server.secrets.extend([self.secrets(window)]);
        let show = |word: &String| server.secrets.redact(word);
        server.summary.command = Some(show(&self.program));
        server.summary.args = self.args.iter().map(show).collect();
        server
    }

    /// The command is left out, because reading an entry would expand and split it.
    fn entry_without_command(&self, settings: &Settings) -> Entry {
        let mut keys = json!({"command": "-", "inheritEnv": true});
        if let Some(is_shared) = self.is_shared {
            keys["isolation"] = if is_shared { "project" } else { "thread" }.into();
        }
        for key in TIMEOUT_KEYS {
            if !settings.defaults.iter().any(|default| default.is(key)) {
                keys[key] = NO_TIMEOUT.into();
            }
        }
        Entry {
            key: self.name.clone(),
            at: 0,
            node: Node::from(&keys),
        }
    }

    /// What the client has given wins over `defaults`, as an entry's own keys do.
    fn fill_in(&self, program: &mut Program, window: &Window) {
        program.command = Template::literal(&self.program);
        program.args = self.args.iter().map(|it| Template::literal(it)).collect();
        program.cwd = Some(Template::literal(&window.folder.to_string_lossy()));
        (program.env).retain(|name, _| !window.environment.contains_key(name));
        program.workspaces = None;
    }

    /// Nothing tells the entry's own variables from the others, so any but a path may be a secret.
    fn secrets(&self, window: &Window) -> Redactor {
        let mut secrets = Redactor::default();
        secrets.add_arguments(self.args.iter().map(String::as_str));
        for (name, value) in &window.environment {
            let is_path = value.starts_with('/') && Path::new(value).exists();
            if !is_path && !PUBLIC_VARIABLES.contains(&name.as_str()) {
                secrets.add(value);
                secrets.add_arguments([value.as_str()]);
            }
        }
        secrets
    }
}
