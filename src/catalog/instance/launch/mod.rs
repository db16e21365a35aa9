//! Resolves an entry into what a session is opened to: a command with its folder and environment,
//! or a URL.

pub mod environment;
pub mod program_stamp;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use self::environment::{inherited_by, lasting_value};
use crate::backend::{Command, Launch, Target, Workspace};
use crate::caller::{DEFAULT, Owner};
use crate::catalog::window_spec::Introduced;
use crate::config::{ConnectionConfig, Endpoint, Isolation, Program, ServerConfig};
use crate::install::{Installs, Package, PackageInputs};
use crate::platform::files::real_path;
use crate::platform::process::{Delegate, LaunchSpec};
use crate::wire::Hello;

/// What a server takes from the proxy or the window that it is run for, beside its entry.
pub struct Surroundings {
    project: Option<Arc<Path>>,
    /// In the order of their names.
    inherited: Arc<[(OsString, OsString)]>,
    /// These two are set if the window has the server to itself.
    hello: Option<Arc<Hello>>,
    delegate: Option<Arc<Delegate>>,
    pub package: Option<Arc<Package>>,
}

impl Surroundings {
    pub fn new(
        config: &ServerConfig,
        connection: &ConnectionConfig,
        introduced: Option<Introduced>,
        installs: &Arc<Installs>,
    ) -> Self {
        let window = introduced.map(|it| &*it.spec.window);
        let project = window.filter(|_| connection.isolation > Isolation::Shared);
        let program = connection.program().into_iter();
        let mut inherited: Vec<_> = program.flat_map(|it| inherited_by(it, window)).collect();
        inherited.sort();
        let owner = introduced.filter(|it| it.owns(connection));
        // Only the proxy can confine a process.
        let is_plain = connection.program().is_some() && !connection.is_sandboxed();
        let mut surroundings = Self {
            project: project.map(|window| window.folder.clone()),
            inherited: inherited.into(),
            hello: owner.map(|it| it.hello.clone()),
            delegate: owner
                .filter(|_| is_plain)
                .and_then(|it| it.spec.delegate.clone()),
            package: None,
        };
        // The proxy would run a package's scripts outside of whatever confines the window.
        let may_install = surroundings.delegate.iter().all(|shim| shim.is_like_proxy);
        let program = connection.program().filter(|_| may_install);
        surroundings.package = program.and_then(|program| {
            let inputs = PackageInputs {
                config,
                program,
                launch: &|| surroundings.launch_for_nobody(program),
                // A client gives its servers only so long to start, and its launcher may be quicker.
                is_awaited: window.is_none() || connection.is_sandboxed(),
            };
            Package::new(installs, inputs)
        });
        surroundings
    }

    /// The program and environment of a start, without what depends on a caller.
    fn launch_for_nobody(&self, program: &Program) -> LaunchSpec {
        let mut fixed = program.clone();
        fixed.args.clear();
        fixed.cwd.take_if(|cwd| cwd.as_text().is_none());
        fixed.env.retain(|_, value| value.as_text().is_some());
        self.command(&fixed, None).spec(None)
    }

    /// Whether its processes are started by a window's shim.
    pub fn is_delegated(&self) -> bool {
        self.delegate.is_some()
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
        let variables = self.inherited.iter();
        let lasting =
            variables.flat_map(|(name, it)| Some([name.clone(), lasting_value(name, it)?]));
        let variables: Vec<_> = lasting.flatten().collect();
        let era = self.hello.iter().filter(|it| it.probes()).map(|_| "modern");
        let hello = self.hello.iter().flat_map(|it| it.texts()).chain(era);
        digest(
            (names.iter().map(String::as_bytes))
                .chain([tenant.unwrap_or_default().as_bytes()])
                .chain([project.as_os_str().as_encoded_bytes()])
                .chain(hello.map(str::as_bytes))
                .chain(variables.iter().map(|text| text.as_encoded_bytes())),
        )
    }

    /// `endpoint` must have no caller's variable left. `owner` and `thread` name the workspace.
    pub fn launch(&self, endpoint: &Endpoint, owner: &Owner, thread: Option<&str>) -> Arc<Launch> {
        let target = match endpoint {
            Endpoint::Remote(remote) => Target::Urls(remote.urls().cloned().collect()),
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
            owner: self.hello.clone(),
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
            delegate: self.delegate.clone(),
            package: self.package.clone(),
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
