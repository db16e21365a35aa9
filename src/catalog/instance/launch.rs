//! Resolves an entry into what a session is opened to: a command with its folder and environment,
//! or a URL.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::backend::{Command, Launch, Target, Workspace};
use crate::caller::{DEFAULT, Owner, Window};
use crate::config::{ConnectionConfig, Endpoint, Isolation, Program, ServerConfig};
use crate::platform::files::real_path;

/// What every server gets from the proxy or its window. Any other variable could hold a secret.
const INHERITED: [&str; 22] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TERM",
    "LANG",
    "LANGUAGE",
    "TZ",
    "TMPDIR",
    "TMP",
    "TEMP",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
];
const INHERITED_PREFIXES: [&str; 2] = ["LC_", "XDG_"];

/// The variables that change with every terminal or run, and so make no instance of their own.
/// `docs/protocol.md` lists them too.
const TRANSIENT: [&str; 16] = [
    "_",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "HOSTNAME",
    "TERM",
    "TERM_SESSION_ID",
    "ITERM_SESSION_ID",
    "TMUX_PANE",
    "WINDOWID",
    "GPG_TTY",
    "SSH_TTY",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "XDG_SESSION_ID",
    "XDG_ACTIVATION_TOKEN",
];

/// What a server takes from the proxy or the window that it is run for, beside its entry.
pub struct Surroundings {
    project: Option<Arc<Path>>,
    /// In the order of their names.
    inherited: Arc<[(OsString, OsString)]>,
}

impl Surroundings {
    pub fn new(connection: &ConnectionConfig, window: Option<&Window>) -> Self {
        let project = window.filter(|_| connection.isolation > Isolation::Shared);
        let program = connection.program().into_iter();
        let mut inherited: Vec<_> = program.flat_map(|it| inherited_by(it, window)).collect();
        inherited.sort();
        Self {
            project: project.map(|window| window.folder.clone()),
            inherited: inherited.into(),
        }
    }

    /// Equal for two entries if they run the same server in the same way. It is the same in every
    /// process, and gives no secret away.
    pub fn digest(&self, config: &ServerConfig) -> u128 {
        let tenant = config.profile.as_ref().and_then(|it| it.tenant.as_deref());
        let names = [
            config.state_name(),
            config.fingerprint().unwrap_or_default(),
        ];
        let project = self.project.as_deref().unwrap_or("".as_ref());
        let lasting = self.inherited.iter();
        let lasting = lasting.filter(|(name, _)| !TRANSIENT.iter().any(|it| name == it));
        let variables = lasting.flat_map(|(name, value)| [name, value]);
        digest(
            (names.iter().map(String::as_bytes))
                .chain([tenant.unwrap_or_default().as_bytes()])
                .chain([project.as_os_str().as_encoded_bytes()])
                .chain(variables.map(|text| text.as_encoded_bytes())),
        )
    }

    /// `endpoint` must have no caller's variable left. `owner` and `thread` name the workspace.
    pub fn launch(&self, endpoint: &Endpoint, owner: &Owner, thread: Option<&str>) -> Arc<Launch> {
        let target = match endpoint {
            Endpoint::Remote(remote) => Target::Url(remote.url.clone()),
            Endpoint::Program(program) => {
                let workspace = program.workspaces.as_ref().map(|layout| {
                    let thread = thread.unwrap_or(DEFAULT);
                    let folder = layout.folder(owner.tenant.as_deref(), &owner.user, thread);
                    Workspace::new(layout, folder)
                });
                Target::Command(Arc::new(self.command(program, workspace)))
            }
        };
        Arc::new(Launch {
            target,
            project: self.project.clone(),
        })
    }

    fn command(&self, program: &Program, workspace: Option<Workspace>) -> Command {
        let project = self.project.as_deref();
        let folder = workspace.as_ref().map(|it| it.folder.to_string_lossy());
        let folder = folder.unwrap_or_default();

        let command = program.command.with_workspace(&folder);
        // A relative path must not come to mean a file in the workspace, which the agent may write.
        let needs_anchor = command.contains('/') && program.cwd.is_none();
        let path = match std::path::absolute(project.unwrap_or("".as_ref()).join(&command)) {
            Ok(absolute) if needs_anchor => absolute,
            _ => command.into(),
        };

        let mut cwd = match (&program.cwd, &workspace) {
            (Some(cwd), _) => Some(PathBuf::from(cwd.with_workspace(&folder))),
            (None, Some(workspace)) => Some(workspace.cwd.clone()),
            (None, None) => project.map(PathBuf::from),
        };
        // A sandbox is granted its `cwd`, and a client with no project open is in the home folder.
        if let Some(project) = project.filter(|it| program.sandbox.is_some() && holds_home(it)) {
            cwd.take_if(|cwd| project.starts_with(real_path(cwd)));
        }
        let args = program.args.iter().map(|arg| arg.with_workspace(&folder));
        let env = program.env.iter();
        let env = env.map(|(name, value)| (name.into(), value.with_workspace(&folder).into()));
        Command {
            program: path,
            args: args.collect(),
            inherited: self.inherited.clone(),
            env: env.collect(),
            cwd,
            workspace,
        }
    }
}

pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let mut digest = Sha256::new();
    for part in parts {
        digest.update((part.len() as u64).to_le_bytes());
        digest.update(part);
    }
    let bytes: [u8; 32] = digest.finalize().into();
    u128::from_le_bytes(std::array::from_fn(|index| bytes[index]))
}

fn holds_home(folder: &Path) -> bool {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    home.is_none_or(|home| home.starts_with(folder))
}

/// The proxy's own variables hold its secrets, so no `inheritEnv` passes them on.
fn inherited_by(program: &Program, window: Option<&Window>) -> Vec<(OsString, OsString)> {
    let is_inherited = |name: &str| {
        let is_standard = INHERITED.iter().any(|it| it.eq_ignore_ascii_case(name))
            || INHERITED_PREFIXES.iter().any(|it| name.starts_with(it));
        !name.starts_with("MCP_SIDECAR_") && (is_standard || program.inherit_env.matches(name))
    };
    let mut variables: Vec<(OsString, OsString)> = match window.map(|it| it.environment.iter()) {
        Some(own) => Vec::from_iter(own.map(|(name, value)| (name.into(), value.into()))),
        None => std::env::vars_os().collect(),
    };
    variables.retain(|(name, _)| name.to_str().is_some_and(is_inherited));
    variables
}
