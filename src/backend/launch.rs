//! What a stdio server's process is launched with: its environment, its folder and its sandbox.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{ConnectOptions, Connector, Workspace};
use crate::caller::{Owner, Window};
use crate::config::{Program, Sandbox};
use crate::platform::files::real_path;
use crate::platform::process::LaunchSpec;
use crate::sandbox::{Occupant, PrivateFolders, SandboxError};
use crate::wire::Failure;

/// The variables that every server gets from the proxy, or from its window. Any other could hold a secret.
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

/// What a process takes from its session.
struct Surroundings {
    workspace: Option<Workspace>,
    window: Option<Arc<Window>>,
    project: Option<Arc<Path>>,
}

/// The folders of a sandbox must be kept until its process has ended.
pub async fn prepare(
    connector: &Arc<Connector>,
    program: &Program,
    options: &ConnectOptions,
) -> Result<(LaunchSpec, Option<PrivateFolders>), Failure> {
    let surroundings = Surroundings {
        workspace: options.workspace.clone(),
        window: options.window.clone(),
        project: options.project.clone(),
    };
    let Some(sandbox) = program.sandbox.clone() else {
        return Ok((launch_spec(program, &surroundings, None), None));
    };
    let (connector, program, owner) = (connector.clone(), program.clone(), options.owner.clone());
    let preparing = tokio::task::spawn_blocking(move || {
        prepare_sandbox(&connector, &program, &sandbox, owner.as_ref(), surroundings)
    });
    match preparing.await {
        Ok(Ok((spec, folders))) => Ok((spec, Some(folders))),
        Ok(Err(error)) => Err(Failure::unavailable(error.to_string())),
        Err(_) => Err(Failure::unavailable("the proxy is shutting down")),
    }
}

fn prepare_sandbox(
    connector: &Connector,
    program: &Program,
    sandbox: &Sandbox,
    owner: Option<&Owner>,
    mut surroundings: Surroundings,
) -> Result<(LaunchSpec, PrivateFolders), SandboxError> {
    // A client with no project open starts in the home folder or above, which must not be granted.
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    let ungranted = surroundings
        .project
        .take_if(|project| home.is_none_or(|home| home.starts_with(project)));
    let workspace = surroundings.workspace.as_ref();
    let sandboxes = &connector.services.sandboxes;
    let folders = sandboxes.private_folders(&connector.sandbox_caches, owner)?;
    let mut spec = launch_spec(program, &surroundings, Some(&folders));
    // `cwd` may name that same folder, through `${workspaceFolder}`.
    if let Some(ungranted) = ungranted
        && spec
            .cwd
            .as_deref()
            .is_some_and(|cwd| ungranted.starts_with(real_path(cwd)))
    {
        spec.cwd = Some(folders.home());
    }
    // `program` has been filled in, so only the entry itself shows what the operator wrote.
    let written = connector.connection.program();
    let written_args = written.map_or(&[][..], |written| &written.args);
    let occupant = Occupant {
        sandbox,
        folders: &folders,
        workspace: workspace.map(|workspace| &*workspace.folder),
        fixed_args: written_args
            .iter()
            .filter_map(|arg| arg.as_text())
            .collect(),
    };
    spec.confinement = Some(sandboxes.confine(&spec, &occupant)?);
    Ok((spec, folders))
}

fn launch_spec(
    program: &Program,
    surroundings: &Surroundings,
    private: Option<&PrivateFolders>,
) -> LaunchSpec {
    let workspace = surroundings.workspace.as_ref();
    let project = surroundings.project.as_deref();
    let folder = workspace.map(|workspace| workspace.folder.to_string_lossy());
    let folder = folder.unwrap_or_default();

    let command = program.command.with_workspace(&folder);
    // A relative path must not come to mean a file in the workspace, which the agent may write.
    let needs_anchor = command.contains('/') && program.cwd.is_none();
    let path = match std::path::absolute(project.unwrap_or("".as_ref()).join(&command)) {
        Ok(absolute) if needs_anchor => absolute,
        _ => command.into(),
    };

    let mut env = inherited_variables(program, surroundings.window.as_deref());
    if let Some(private) = private {
        // These lead into the proxy's own home.
        env.retain(|(name, _)| !name.as_encoded_bytes().starts_with(b"XDG_"));
        env.extend(
            private
                .variables()
                .map(|(name, path)| (name.into(), path.into())),
        );
    }
    let temp = workspace.map(|workspace| workspace.temp.clone());
    if let Some(temp) = temp.or(private.map(PrivateFolders::temp)) {
        env.extend(["TMPDIR", "TMP", "TEMP"].map(|name| (name.into(), temp.clone().into())));
    }
    for (name, value) in &program.env {
        env.push((name.into(), value.with_workspace(&folder).into()));
    }

    let cwd = match (&program.cwd, workspace) {
        (Some(cwd), _) => Some(PathBuf::from(cwd.with_workspace(&folder))),
        (None, Some(workspace)) => Some(workspace.cwd.clone()),
        (None, None) => project
            .map(PathBuf::from)
            .or(private.map(PrivateFolders::home)),
    };
    LaunchSpec {
        program: path,
        args: program
            .args
            .iter()
            .map(|arg| arg.with_workspace(&folder))
            .collect(),
        env,
        cwd,
        confinement: None,
    }
}

/// The proxy's own variables hold its secrets, so no `inheritEnv` passes them on.
fn inherited_variables(program: &Program, window: Option<&Window>) -> Vec<(OsString, OsString)> {
    let is_inherited = |name: &str| {
        !name.starts_with("MCP_SIDECAR_")
            && (is_standard(name) || program.inherit_env.matches(name))
    };
    let mut variables: Vec<(OsString, OsString)> = match window {
        Some(window) => window
            .environment
            .iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        None => std::env::vars_os().collect(),
    };
    variables.retain(|(name, _)| name.to_str().is_some_and(is_inherited));
    variables
}

fn is_standard(variable: &str) -> bool {
    INHERITED
        .iter()
        .any(|name| name.eq_ignore_ascii_case(variable))
        || INHERITED_PREFIXES
            .iter()
            .any(|prefix| variable.starts_with(prefix))
}
