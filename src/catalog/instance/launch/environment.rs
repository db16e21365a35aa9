//! Which variables a server inherits, and which of those tell one instance from another.

use std::ffi::{OsStr, OsString};

use crate::caller::Window;
use crate::config::Program;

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

/// The variables that change with every terminal or every run of a client, and so make no instance
/// of their own. A `*` stands for any ending. `docs/protocol.md` lists them too.
const TRANSIENT: &str = "\
    _ PWD OLDPWD SHLVL HOSTNAME TERM COLUMNS LINES WINDOWID GPG_TTY SSH_TTY SSH_CLIENT \
    SSH_CONNECTION XDG_SESSION_ID XDG_ACTIVATION_TOKEN INVOCATION_ID JOURNAL_STREAM \
    TERM_SESSION_ID ITERM_SESSION_ID TMUX_PANE ZELLIJ_PANE_ID WEZTERM_PANE KITTY_WINDOW_ID \
    KITTY_PID ALACRITTY_WINDOW_ID GNOME_TERMINAL_SCREEN KONSOLE_DBUS_* STARSHIP_SESSION_KEY \
    ATUIN_SESSION ATUIN_HISTORY_ID FNM_MULTISHELL_PATH npm_config_user_agent \
    VSCODE_PID VSCODE_IPC_HOOK* VSCODE_GIT_IPC_HANDLE GEMINI_CLI_IDE_* OPENCODE_PID \
    CLAUDE_PID CLAUDE_CODE_SESSION_* CLAUDE_CODE_LAUNCHED_BY_SESSION_IDS CLAUDE_CODE_SSE_PORT \
    CLAUDE_CODE_CHILD_NOTES_DIR CLAUDE_CODE_MESSAGING_* COPILOT_AGENT_SESSION_ID COPILOT_LOADER_PID";

/// Codex puts a new folder on `PATH` for each run, and fnm one for each shell.
const TRANSIENT_FOLDERS: [&str; 2] = ["/codex-arg0", "/fnm_multishells/"];

/// As much of a variable's value as makes an instance. `None` if it is transient.
pub fn lasting_value(name: &OsStr, value: &OsStr) -> Option<OsString> {
    let name = name.to_string_lossy();
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    };
    if TRANSIENT.split(' ').any(matches) {
        return None;
    }
    if name != "PATH" {
        return Some(value.into());
    }
    let is_transient = |folder: &str| TRANSIENT_FOLDERS.iter().any(|it| folder.contains(it));
    let folders = std::env::split_paths(value);
    std::env::join_paths(folders.filter(|it| !is_transient(&it.to_string_lossy()))).ok()
}

/// The proxy's own variables hold its secrets, so no `inheritEnv` passes them on.
pub fn inherited_by(program: &Program, window: Option<&Window>) -> Vec<(OsString, OsString)> {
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
