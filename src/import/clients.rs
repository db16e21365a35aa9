//! The clients whose configs can be imported: where they keep them, and how they differ.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::call_limit::CallLimit;
use crate::config::ClientFile;
use crate::platform::files::real_path;
use crate::platform::process;

pub struct Client {
    pub name: &'static str,
    /// Under the home folder. One under `.config` is also looked for where macOS and
    /// `XDG_CONFIG_HOME` would have it.
    user_files: &'static [&'static str],
    /// Under a project's folder.
    project_files: &'static [&'static str],
    /// A variable that names another folder for the first of its `user_files`.
    folder_variable: Option<&'static str>,
    /// Where rules may name its servers by their commands. A relative path is looked for under the
    /// home folder and in each project, and a folder stands for its files.
    policy_files: &'static [&'static str],
    /// Whether a project's entry overrides the user's key by key.
    pub merges_entries: bool,
    pub call_limit: CallLimit,
}

const OTHER: Client = Client {
    name: "another client",
    user_files: &[],
    project_files: &[],
    folder_variable: None,
    policy_files: &[],
    merges_entries: false,
    call_limit: CallLimit::NONE,
};

const CLIENTS: [Client; 12] = [
    Client {
        name: "Claude Code",
        call_limit: CallLimit {
            variable: Some("MCP_TOOL_TIMEOUT"),
            ..CallLimit::NONE.or_milliseconds_in("timeout")
        },
        user_files: &[".claude.json"],
        project_files: &[".mcp.json"],
        folder_variable: Some("CLAUDE_CONFIG_DIR"),
        policy_files: &[
            ".claude/settings.json",
            ".claude/settings.local.json",
            ".claude/remote-settings.json",
            "/etc/claude-code/managed-settings.json",
            "/etc/claude-code/managed-settings.d",
            "/Library/Application Support/ClaudeCode/managed-settings.json",
            "/Library/Application Support/ClaudeCode/managed-settings.d",
        ],
        ..OTHER
    },
    Client {
        name: "Claude Desktop",
        // The shortest limit that its users report.
        call_limit: CallLimit::seconds(60),
        user_files: &[".config/Claude/claude_desktop_config.json"],
        ..OTHER
    },
    Client {
        name: "Cursor",
        // The shortest limit that its users report.
        call_limit: CallLimit::seconds(60),
        user_files: &[".cursor/mcp.json"],
        project_files: &[".cursor/mcp.json"],
        ..OTHER
    },
    Client {
        name: "VS Code",
        user_files: &[
            ".config/Code/User/mcp.json",
            ".config/Code - Insiders/User/mcp.json",
        ],
        project_files: &[".vscode/mcp.json"],
        policy_files: &[".config/Code/User/settings.json", "/etc/vscode/policy.json"],
        ..OTHER
    },
    Client {
        name: "Windsurf",
        user_files: &[".codeium/windsurf/mcp_config.json"],
        ..OTHER
    },
    Client {
        name: "Gemini CLI",
        call_limit: CallLimit::seconds(600).or_milliseconds_in("timeout"),
        user_files: &[".gemini/settings.json"],
        project_files: &[".gemini/settings.json"],
        ..OTHER
    },
    Client {
        name: "Cline",
        call_limit: CallLimit::seconds(60).or_seconds_in("timeout"),
        user_files: &[
            ".config/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
            ".cline/data/settings/cline_mcp_settings.json",
        ],
        ..OTHER
    },
    Client {
        name: "Roo Code",
        call_limit: CallLimit::seconds(60).or_seconds_in("timeout"),
        user_files: &[
            ".config/Code/User/globalStorage/rooveterinaryinc.roo-cline/settings/mcp_settings.json",
        ],
        project_files: &[".roo/mcp.json"],
        ..OTHER
    },
    Client {
        name: "Zed",
        call_limit: CallLimit {
            setting: Some("/context_server_timeout"),
            ..CallLimit::seconds(60).or_seconds_in("timeout")
        },
        user_files: &[".config/zed/settings.json"],
        project_files: &[".zed/settings.json"],
        ..OTHER
    },
    Client {
        name: "opencode",
        call_limit: CallLimit {
            setting: Some("/experimental/mcp_timeout"),
            ..CallLimit::seconds(60).or_milliseconds_in("timeout")
        },
        user_files: &[
            ".config/opencode/opencode.json",
            ".config/opencode/opencode.jsonc",
        ],
        project_files: &["opencode.json", "opencode.jsonc"],
        ..OTHER
    },
    Client {
        name: "Codex",
        call_limit: CallLimit::seconds(300).or_seconds_in("tool_timeout_sec"),
        user_files: &[".codex/config.toml"],
        project_files: &[".codex/config.toml"],
        folder_variable: Some("CODEX_HOME"),
        policy_files: &["/etc/codex/requirements.toml"],
        merges_entries: true,
    },
    Client {
        name: "Copilot CLI",
        call_limit: CallLimit::seconds(180).or_milliseconds_in("timeout"),
        user_files: &[".copilot/mcp-config.json"],
        folder_variable: Some("COPILOT_HOME"),
        policy_files: &[
            "/etc/github-copilot/managed-settings.json",
            "/Library/Application Support/GitHubCopilot/managed-settings.json",
        ],
        ..OTHER
    },
];

impl Client {
    pub fn is_known(&self) -> bool {
        self.name != OTHER.name
    }

    /// Where a file of the user's is if the client's variable names another folder.
    fn moved(&self, user_file: &str) -> Option<PathBuf> {
        let folder = PathBuf::from(std::env::var_os(self.folder_variable?)?);
        Some(folder.join(Path::new(user_file).file_name()?))
    }
}

/// A client's config file.
pub struct Source {
    pub path: PathBuf,
    pub client: &'static Client,
    /// Set if the whole file is one project's.
    pub project: Option<PathBuf>,
}

impl Source {
    /// Tells by its path whose file it is.
    pub fn named(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or(path.into());
        let is_this = |other: &Path| real_path(other) == real_path(&path);
        if let Some(source) = user_sources().find(|source| is_this(&source.path)) {
            return source;
        }
        let folder = |file: &str| {
            path.ancestors()
                .nth(Path::new(file).iter().count())
                .map(real_path)
        };
        let mut candidates = project_files().filter(|(_, file)| path.ends_with(file));
        let (client, project) = match candidates.next() {
            Some((client, file)) => (
                client,
                folder(file).filter(|folder| Some(folder) != home().as_ref()),
            ),
            None => (client_by_file_name(&path), None),
        };
        Self {
            path,
            client,
            project,
        }
    }

    /// The project that the file belongs to, and those that it lists, as Claude Code's and Codex's do.
    pub fn projects(&self) -> Vec<PathBuf> {
        let content = ClientFile::read(&self.path).map(|file| file.content);
        let listed = content.iter().flat_map(|it| it["projects"].as_object());
        let folders = listed.flat_map(|projects| projects.keys().map(PathBuf::from));
        let folders = folders.filter(|folder| folder.is_absolute());
        folders.chain(self.project.clone()).collect()
    }

    /// Goes by the file that a link leads to. If git can't say, a file in a repository counts.
    pub fn is_tracked_in_git(&self) -> bool {
        let path = real_path(&self.path);
        let folder = path.parent().unwrap_or(&path);
        if !folder.ancestors().any(|it| it.join(".git").exists()) {
            return false;
        }
        // The repository's own settings must not get to run a program.
        let git = |args: &[&str]| {
            let mut args: Vec<_> = ["-c", "core.fsmonitor=false"]
                .iter()
                .chain(args)
                .map(AsRef::as_ref)
                .collect();
            args.push(path.as_os_str());
            process::succeeds("git", &args, folder).unwrap_or(false)
        };
        !git(&["ls-files", "--"]) || git(&["ls-files", "--error-unmatch", "--"])
    }
}

/// The user's own files, and then those of the current folder and of each project that a client lists.
pub fn find_installed() -> Vec<Source> {
    let mut sources: Vec<Source> = user_sources()
        .filter(|source| source.path.is_file())
        .collect();
    let listed = sources.iter().flat_map(Source::projects);
    let projects: Vec<PathBuf> = std::env::current_dir().into_iter().chain(listed).collect();
    for project in projects {
        let paths = project_files().map(|(_, file)| project.join(file));
        sources.extend(
            paths
                .filter(|path| path.is_file())
                .map(|path| Source::named(&path)),
        );
    }
    sources
}

/// The files that may hold each client's rules, for these projects and the current folder.
pub fn policy_files(projects: &BTreeSet<PathBuf>) -> Vec<(&'static Client, PathBuf)> {
    let mut found = Vec::new();
    for client in &CLIENTS {
        let mut places = BTreeSet::new();
        for file in client.policy_files {
            places.extend(places_of(file).into_iter().chain(client.moved(file)));
            places.extend(projects.iter().map(|project| project.join(file)));
            places.extend(std::path::absolute(file));
        }
        let in_folders = places
            .iter()
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten();
        let files = in_folders.map(|it| it.path()).chain(places.clone());
        found.extend(files.filter(|it| it.is_file()).map(|path| (client, path)));
    }
    found
}

fn user_sources() -> impl Iterator<Item = Source> {
    CLIENTS.iter().flat_map(|client| {
        let usual = client.user_files.iter().flat_map(|file| places_of(file));
        let moved = client.moved(client.user_files[0]);
        moved.into_iter().chain(usual).map(move |path| Source {
            path,
            client,
            project: None,
        })
    })
}

fn places_of(user_file: &str) -> Vec<PathBuf> {
    let mut places: Vec<PathBuf> = home().iter().map(|home| home.join(user_file)).collect();
    if let Some(rest) = user_file.strip_prefix(".config/") {
        let folders = [
            std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from),
            home().map(|home| home.join("Library/Application Support")),
        ];
        places.extend(
            folders
                .into_iter()
                .flatten()
                .map(|folder| folder.join(rest)),
        );
    }
    places.retain(|path| path.is_absolute());
    places
}

fn project_files() -> impl Iterator<Item = (&'static Client, &'static str)> {
    CLIENTS
        .iter()
        .flat_map(|client| client.project_files.iter().map(move |file| (client, *file)))
}

/// For a copy in another place. The two names that several clients use say nothing.
fn client_by_file_name(path: &Path) -> &'static Client {
    let name = path
        .file_name()
        .filter(|name| *name != "mcp.json" && *name != "settings.json");
    let has_name = |client: &&Client| {
        client
            .user_files
            .iter()
            .any(|file| Path::new(file).file_name() == name)
    };
    CLIENTS.iter().find(has_name).unwrap_or(&OTHER)
}

fn home() -> Option<PathBuf> {
    std::env::home_dir().as_deref().map(real_path)
}
