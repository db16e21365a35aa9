//! The clients whose configs can be imported: where they keep them, and how they differ.

use std::path::{Path, PathBuf};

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
    /// Whether it expands `${…}` in an entry.
    pub expands_variables: bool,
    /// Whether it is known to give its servers all of its own variables.
    pub passes_all_variables: bool,
    /// Whether it is known to start a project's servers in that project.
    pub starts_in_project: bool,
    /// Its `type` for a server that is a program.
    pub stdio_type: &'static str,
    /// Whether its `command` is a list that has the arguments too.
    pub has_command_list: bool,
}

const OTHER: Client = Client {
    name: "another client",
    user_files: &[],
    project_files: &[],
    folder_variable: None,
    expands_variables: true,
    passes_all_variables: false,
    starts_in_project: false,
    stdio_type: "stdio",
    has_command_list: false,
};

const CLIENTS: [Client; 12] = [
    Client {
        name: "Claude Code",
        user_files: &[".claude.json"],
        project_files: &[".mcp.json"],
        folder_variable: Some("CLAUDE_CONFIG_DIR"),
        passes_all_variables: true,
        starts_in_project: true,
        ..OTHER
    },
    Client {
        name: "Claude Desktop",
        user_files: &[".config/Claude/claude_desktop_config.json"],
        expands_variables: false,
        ..OTHER
    },
    Client {
        name: "Cursor",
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
        starts_in_project: true,
        ..OTHER
    },
    Client {
        name: "Windsurf",
        user_files: &[".codeium/windsurf/mcp_config.json"],
        ..OTHER
    },
    Client {
        name: "Gemini CLI",
        user_files: &[".gemini/settings.json"],
        project_files: &[".gemini/settings.json"],
        starts_in_project: true,
        ..OTHER
    },
    Client {
        name: "Cline",
        user_files: &[
            ".config/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
            ".cline/data/settings/cline_mcp_settings.json",
        ],
        ..OTHER
    },
    Client {
        name: "Roo Code",
        user_files: &[
            ".config/Code/User/globalStorage/rooveterinaryinc.roo-cline/settings/mcp_settings.json",
        ],
        project_files: &[".roo/mcp.json"],
        ..OTHER
    },
    Client {
        name: "Zed",
        user_files: &[".config/zed/settings.json"],
        project_files: &[".zed/settings.json"],
        expands_variables: false,
        ..OTHER
    },
    Client {
        name: "opencode",
        user_files: &[
            ".config/opencode/opencode.json",
            ".config/opencode/opencode.jsonc",
        ],
        project_files: &["opencode.json", "opencode.jsonc"],
        starts_in_project: true,
        stdio_type: "local",
        has_command_list: true,
        ..OTHER
    },
    Client {
        name: "Codex",
        user_files: &[".codex/config.toml"],
        project_files: &[".codex/config.toml"],
        folder_variable: Some("CODEX_HOME"),
        expands_variables: false,
        starts_in_project: true,
        ..OTHER
    },
    Client {
        name: "Copilot CLI",
        user_files: &[".copilot/mcp-config.json"],
        folder_variable: Some("COPILOT_HOME"),
        stdio_type: "local",
        ..OTHER
    },
];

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

    /// If git can't say, a project's file counts as shared. A user's own file never does, though
    /// many keep those in git too.
    pub fn is_shared_in_git(&self) -> bool {
        let Some(project) = &self.project else {
            return false;
        };
        if !project
            .ancestors()
            .any(|folder| folder.join(".git").exists())
        {
            return false;
        }
        // The repository's own settings must not get to run a program.
        let git = |args: &[&str]| {
            let mut args: Vec<_> = ["-c", "core.fsmonitor=false"]
                .iter()
                .chain(args)
                .map(AsRef::as_ref)
                .collect();
            args.push(self.path.as_os_str());
            process::succeeds("git", &args, project).unwrap_or(false)
        };
        !git(&["ls-files", "--"]) || git(&["ls-files", "--error-unmatch", "--"])
    }
}

/// The user's own files, and then those of the current folder and of each project that a client lists.
pub fn find_installed() -> Vec<Source> {
    let mut sources: Vec<Source> = user_sources()
        .filter(|source| source.path.is_file())
        .collect();
    let listed = sources
        .iter()
        .flat_map(|source| listed_projects(&source.path));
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

/// The folders under `projects`, which Claude Code and Codex both have.
fn listed_projects(path: &Path) -> Vec<PathBuf> {
    let file = std::fs::read(path)
        .ok()
        .and_then(|bytes| ClientFile::parse(path, &bytes).ok());
    let projects = file
        .as_ref()
        .and_then(|file| file.content["projects"].as_object());
    let folders = projects
        .into_iter()
        .flat_map(|projects| projects.keys().map(PathBuf::from));
    folders.filter(|folder| folder.is_absolute()).collect()
}

fn user_sources() -> impl Iterator<Item = Source> {
    CLIENTS.iter().flat_map(|client| {
        let usual = client.user_files.iter().flat_map(|file| places_of(file));
        let moved = || {
            Some(
                PathBuf::from(std::env::var_os(client.folder_variable?)?)
                    .join(Path::new(client.user_files[0]).file_name()?),
            )
        };
        moved().into_iter().chain(usual).map(move |path| Source {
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
