//! What a stdio server's process is launched with: its environment, its folder and its sandbox.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use super::{ConnectOptions, Connector, Workspace};
use crate::caller::Owner;
use crate::config::{Endpoint, Program, Sandbox};
use crate::platform::process::LaunchSpec;
use crate::sandbox::{Occupant, PrivateFolders, SandboxError};
use crate::wire::Failure;

/// The variables that every server gets from the proxy. Any other could hold a secret.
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

/// The folders of a sandbox must be kept until its process has ended.
pub async fn prepare(
    connector: &Arc<Connector>,
    program: &Program,
    options: &ConnectOptions,
) -> Result<(LaunchSpec, Option<PrivateFolders>), Failure> {
    let Some(sandbox) = program.sandbox.clone() else {
        return Ok((launch_spec(program, options.workspace.as_ref(), None), None));
    };
    let (connector, program) = (connector.clone(), program.clone());
    let (owner, workspace) = (options.owner.clone(), options.workspace.clone());
    let preparing = tokio::task::spawn_blocking(move || {
        prepare_sandbox(
            &connector,
            &program,
            &sandbox,
            owner.as_ref(),
            workspace.as_ref(),
        )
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
    workspace: Option<&Workspace>,
) -> Result<(LaunchSpec, PrivateFolders), SandboxError> {
    let sandboxes = &connector.services.sandboxes;
    let folders = sandboxes.private_folders(&connector.sandbox_caches, owner)?;
    let mut spec = launch_spec(program, workspace, Some(&folders));
    // `program` has been filled in, so only the entry itself shows what the operator wrote.
    let written_args = match &connector.connection.endpoint {
        Endpoint::Program(written) => &written.args[..],
        Endpoint::Remote(_) => &[],
    };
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
    workspace: Option<&Workspace>,
    private: Option<&PrivateFolders>,
) -> LaunchSpec {
    let folder = workspace.map(|workspace| workspace.folder.to_string_lossy());
    let folder = folder.unwrap_or_default();

    let command = program.command.with_workspace(&folder);
    // A relative path must not come to mean a file in the workspace, which the agent may write.
    let needs_anchor = command.contains('/') && program.cwd.is_none();
    let path = match std::path::absolute(&command) {
        Ok(absolute) if needs_anchor => absolute,
        _ => command.into(),
    };

    let mut env = inherited_variables(program);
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
        (None, Some(workspace)) => Some(workspace.folder.clone()),
        (None, None) => private.map(PrivateFolders::home),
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
fn inherited_variables(program: &Program) -> Vec<(OsString, OsString)> {
    let is_inherited = |name: &str| {
        !name.starts_with("MCP_SIDECAR_")
            && (is_standard(name) || program.inherit_env.matches(name))
    };
    std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(is_inherited))
        .collect()
}

fn is_standard(variable: &str) -> bool {
    INHERITED
        .iter()
        .any(|name| name.eq_ignore_ascii_case(variable))
        || INHERITED_PREFIXES
            .iter()
            .any(|prefix| variable.starts_with(prefix))
}
