//! The keys of a stdio server.

use std::collections::BTreeMap;
use std::path::Path;

use super::env_file::EnvFile;
use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Setting};
use crate::config::read::template::{Template, WORKSPACE_MARK};
use crate::config::read::values::{Pairs, keyword, setting};
use crate::config::read::variables::expand_home;
use crate::config::{Globs, Sandbox, WorkspaceLayout};

/// The keys that apply only to an entry with a `command`.
pub const PROGRAM_KEYS: [&str; 7] = [
    "args",
    "env",
    "envFile",
    "cwd",
    "inheritEnv",
    "sandbox",
    "install",
];

/// A server that runs as a child process and speaks over stdio.
#[derive(Clone, PartialEq)]
pub struct Program {
    pub command: Template,
    pub args: Vec<Template>,
    pub env: BTreeMap<String, Template>,
    pub cwd: Option<Template>,
    pub inherit_env: Globs,
    pub sandbox: Option<Sandbox>,
    pub install: Install,
    pub workspaces: Option<WorkspaceLayout>,
}

/// Whether the package of an `npx` or `uvx` command is installed once, and how it is updated.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Install {
    Off,
    #[default]
    Latest,
    Locked,
}

setting!(Install, {"anyOf": [{"type": "boolean"}, {"enum": ["locked"]}]}, |node, context| {
    match node.flag() {
        Some(true) => Ok(Install::Latest),
        Some(false) => Ok(Install::Off),
        None => keyword(node, context, &[("true", Install::Latest), ("false", Install::Off), ("locked", Install::Locked)]),
    }
});

/// Which of the proxy's environment variables a program inherits: all, none, or those that match.
struct InheritEnv(Globs);

setting!(InheritEnv, {"anyOf": [{"type": "boolean"}, (Globs::schema())]}, |node, context| match node.flag() {
    Some(true) => Globs::new(vec!["*".into()]).map(InheritEnv),
    Some(false) => Globs::new(Vec::new()).map(InheritEnv),
    None => Globs::read(node, context).map(InheritEnv),
});

impl Program {
    /// Returns `None` if the entry has no usable `command`.
    pub(in crate::config) fn read(keys: &mut Keys) -> Option<Self> {
        let command: Option<Template> = keys.get("command", "The program of a stdio server.");
        let args: Vec<Template> = keys.get("args", "Its arguments.").unwrap_or_default();
        let env_file =
            keys.get::<EnvFile>("envFile", "A file of NAME=value lines; `env` wins over it.");
        let env_pairs = keys.get::<Pairs<Template>>("env", "Its environment variables.");
        let cwd = keys.get::<Template>("cwd", "Its working folder.");
        let inherit = keys.get::<InheritEnv>(
            "inheritEnv",
            "True, or globs: variables of the proxy that it also gets.",
        );
        let sandbox = keys
            .get(
                "sandbox",
                "True, or what it may reach: confines it, on Linux. Default: on with tenants and workspaces.",
            )
            .flatten();
        let install = keys.get(
            "install",
            "Installs an npx or uvx package once: true, false, or locked against updates. Default: true.",
        );

        let env = merge_env(env_file, env_pairs, keys);
        let cwd = cwd.map(|cwd| keys.context.variables.locate_template(cwd));
        let command = command?.trimmed();
        if let Some(variable) = command.caller_variables().next() {
            keys.error(
                "command",
                format!("{variable} can't be in `command`; put it in `args` or `env`"),
            );
            return None;
        }
        let mut words = command_words(&command, args).into_iter();
        let Some(command) = words.next().filter(|command| command.as_text() != Some("")) else {
            keys.error("command", "`command` is empty or has an unclosed quote");
            return None;
        };
        let program = Self {
            command,
            args: words.collect(),
            env,
            cwd,
            inherit_env: inherit.map(|globs| globs.0).unwrap_or_default(),
            sandbox,
            install: install.unwrap_or_default(),
            workspaces: None,
        };
        if program.shell_script().is_some_and(Template::needs_caller) {
            keys.error("args", "a shell would run a caller's value as code; pass it in `env`, and write \"$NAME\" in the script");
        }
        let shown_args: Vec<String> = program.args.iter().map(Template::to_string).collect();
        keys.context
            .variables
            .secrets
            .add_arguments(shown_args.iter().map(String::as_str));
        Some(program)
    }

    pub(in crate::config) fn templates(&self) -> impl Iterator<Item = &Template> {
        [&self.command]
            .into_iter()
            .chain(&self.args)
            .chain(self.env.values())
            .chain(&self.cwd)
    }

    /// Whether it runs in the proxy's folder, and has an argument such as `.` or `--root=src`.
    pub(in crate::config) fn names_relative_folder(&self) -> bool {
        let is_relative_folder = |arg: &str| {
            let value = Path::new(arg.split_once('=').map_or(arg, |(_, value)| value));
            value.is_relative() && value.is_dir()
        };
        let runs_elsewhere =
            self.cwd.is_some() || self.workspaces.is_some() || self.sandbox.is_some();
        let mut args = self.args.iter().filter_map(Template::as_text);
        !runs_elsewhere && args.any(is_relative_folder)
    }

    /// The script of a command line such as `bash -lc SCRIPT`.
    fn shell_script(&self) -> Option<&Template> {
        const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
        let is_shell = |word: &str| SHELLS.iter().any(|shell| Path::new(word).ends_with(shell));
        let is_script_flag =
            |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
        let mut words = [&self.command].into_iter().chain(&self.args);
        words.find(|word| word.as_text().is_some_and(is_shell))?;
        words.find(|word| word.as_text().is_some_and(is_script_flag))?;
        words.next()
    }
}

/// Merges `env` over `envFile`, checks the names, and records every value but `PATH` as a secret.
fn merge_env(
    env_file: Option<EnvFile>,
    env_pairs: Option<Pairs<Template>>,
    keys: &mut Keys,
) -> BTreeMap<String, Template> {
    let mut env: BTreeMap<String, Template> = BTreeMap::new();
    if let Some(file) = env_file {
        env.extend(file.0);
    }
    if let Some(pairs) = env_pairs {
        env.extend(pairs.0);
    }
    let has_invalid_name = env
        .keys()
        .any(|name| name.is_empty() || name.contains(['=', '\0']));
    if has_invalid_name {
        keys.error("env", "a name in `env` is empty or has an = in it");
    }
    for (name, value) in &env {
        if name != "PATH" {
            keys.context.variables.secrets.add_template(value);
        }
    }
    env
}

/// The program followed by its arguments, with `~/` expanded. If there are no `args`, `command` may
/// be a whole command line, which is split as a shell would. An unclosed quote yields no words.
fn command_words(command: &Template, args: Vec<Template>) -> Vec<Template> {
    let command = expand_home(&command.with_workspace(WORKSPACE_MARK));
    let is_command_line =
        args.is_empty() && command.contains(char::is_whitespace) && !is_program(&command);
    let own_words = if is_command_line {
        shell_words::split(&command).unwrap_or_default()
    } else {
        vec![command]
    };
    let words = own_words
        .iter()
        .map(|word| Template::from_marked(word))
        .chain(args);
    let with_home = |word: Template| {
        let start = expand_home(word.fixed_start());
        word.with_start(&start)
    };
    words.map(with_home).collect()
}

/// Whether `name` is a file, either as a path or in a folder of `PATH`.
fn is_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    Path::new(name).is_file()
        || std::env::split_paths(&path).any(|folder| folder.join(name).is_file())
}
