//! Variables in strings, in the syntax of every dialect.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{Redactor, Sources};

/// Stands for `${workspace}`, which is known only when a session opens. No argument or path can hold a NUL.
const WORKSPACE: &str = "\0";

/// Their values say nothing secret, and masking them would hide every path in an error.
const PUBLIC: [&str; 7] = ["HOME", "LANG", "LOGNAME", "PATH", "PWD", "TMPDIR", "USER"];

/// A string with its variables resolved, but for `${workspace}`.
#[derive(Clone, PartialEq, Eq, serde::Serialize)]
pub struct Template(pub(super) String);

impl Template {
    pub(super) fn literal(text: &str) -> Self {
        Self(text.replace(WORKSPACE, ""))
    }

    pub fn fill(&self, workspace: &str) -> String {
        self.0.replace(WORKSPACE, workspace)
    }

    pub(super) fn needs_workspace(&self) -> bool {
        self.0.contains(WORKSPACE)
    }

    pub(super) fn without_workspace(self) -> Result<String, String> {
        let misplaced = "${workspace} works only in `command`, `args`, `env` and `cwd`";
        if self.needs_workspace() {
            Err(misplaced.into())
        } else {
            Ok(self.0)
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Resolve,
    /// As `Resolve`, and `$NAME` counts inside a string too.
    ResolveInline,
    /// A disabled entry needs none of its variables.
    Keep,
    /// An entry from the admin API must not read the proxy's environment or files.
    Refuse,
}

#[derive(Default)]
pub struct Variables {
    pub mode: Mode,
    /// The project folder: relative paths start here.
    pub folder: PathBuf,
    /// The defaults of VS Code's `inputs`.
    pub inputs: HashMap<String, String>,
    pub sources: Sources,
    pub secrets: Redactor,
}

impl Variables {
    pub fn expand(&mut self, text: &str) -> Result<Template, String> {
        if text.contains(WORKSPACE) {
            return Err("a NUL character is not allowed".into());
        }
        if self.mode == Mode::Keep {
            return Ok(Template(text.into()));
        }
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some(start) = rest.find(['$', '{']) {
            expanded.push_str(&rest[..start]);
            rest = &rest[start..];
            let is_whole = matches!(&text[..text.len() - rest.len()], "" | "Bearer ");
            if let Some(after) = rest.strip_prefix("$${") {
                expanded.push_str("${");
                rest = after;
            } else if let Some((name, after)) = self.placeholder(rest, is_whole)? {
                expanded.push_str(&self.resolve(name)?);
                rest = after;
            } else {
                expanded.push_str(&rest[..1]);
                rest = &rest[1..];
            }
        }
        Ok(Template(expanded + rest))
    }

    /// The variable that `text` starts with, and what follows it.
    fn placeholder<'a>(
        &self,
        text: &'a str,
        is_whole: bool,
    ) -> Result<Option<(&'a str, &'a str)>, String> {
        const MAX_NESTING: usize = 8;
        let braced = text.strip_prefix("${").or_else(|| {
            text.strip_prefix('{')
                .filter(|inner| inner.starts_with("env:") || inner.starts_with("file:"))
        });
        if let Some(inner) = braced {
            let mut depth = 1;
            let end = inner.find(|letter| {
                depth = depth + usize::from(letter == '{') - usize::from(letter == '}');
                depth == 0 || depth > MAX_NESTING
            });
            let end = end
                .filter(|_| depth == 0)
                .ok_or("a variable is not closed with }; write $${ for a literal ${")?;
            return Ok(Some((&inner[..end], &inner[end + 1..])));
        }
        let Some(bare) = text.strip_prefix('$') else {
            return Ok(None);
        };
        let (name, after) = bare.split_at(
            bare.find(|letter| !is_name_letter(letter))
                .unwrap_or(bare.len()),
        );
        let counts = self.mode == Mode::ResolveInline || (is_whole && after.is_empty());
        Ok((counts && is_name(name)).then_some((name, after)))
    }

    fn resolve(&mut self, variable: &str) -> Result<String, String> {
        if self.mode == Mode::Refuse {
            return Err("variables are not allowed here; write $${ for a literal ${".into());
        }
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let variable = variable.trim();
        match variable {
            "workspace" => return Ok(WORKSPACE.into()),
            "self" => return own_path().map(|path| text(&path)),
            "userHome" => {
                return std::env::home_dir()
                    .map(|home| text(&home))
                    .ok_or("there is no home folder".into());
            }
            "workspaceFolder" => return Ok(text(&self.folder)),
            "workspaceFolderBasename" => {
                return Ok(text(self.folder.file_name().unwrap_or_default().as_ref()));
            }
            "pathSeparator" | "/" => return Ok(std::path::MAIN_SEPARATOR_STR.into()),
            _ => {}
        }
        if let Some(path) = variable.strip_prefix("file:") {
            let path = self.expand(path)?.without_workspace()?;
            let content = self.read_file(&self.locate(&path))?;
            let content = content
                .strip_suffix('\n')
                .map_or(&*content, |line| line.strip_suffix('\r').unwrap_or(line));
            self.secrets.add(content);
            return Ok(Template::literal(content).0);
        }
        if let Some(id) = variable.strip_prefix("input:") {
            let name = format!(
                "MCP_SIDECAR_INPUT_{}",
                id.to_uppercase()
                    .replace(|letter| !is_name_letter(letter), "_")
            );
            let value = self
                .services(&name)
                .or_else(|| self.inputs.get(id).map(|text| Template::literal(text).0));
            return value
                .inspect(|value| self.secrets.add(value))
                .ok_or(format!("set {name} for the input {id:?}"));
        }
        let variable = variable.strip_prefix("env:").unwrap_or(variable);
        let (name, default) = variable
            .split_once(":-")
            .map_or((variable, None), |(name, text)| (name, Some(text)));
        if !is_name(name) {
            return Err(format!(
                "${{{name}}} is not a variable; write ${{NAME}} for one from the environment"
            ));
        }
        match (self.services(name), default) {
            (Some(value), _) if !value.is_empty() || default.is_none() => Ok(value),
            (_, Some(default)) => Ok(self.expand(default)?.0),
            (_, None) => Err(format!(
                "the variable {name} is not set; set it, or write ${{{name}:-default}}"
            )),
        }
    }

    fn services(&mut self, name: &str) -> Option<String> {
        let value = std::env::var(name).ok()?;
        if !PUBLIC.contains(&name) {
            self.secrets.add(&value);
        }
        Some(value)
    }

    /// Reads a file that the config refers to, and so has it watched.
    pub fn read_file(&mut self, path: &Path) -> Result<String, String> {
        let bytes = self
            .sources
            .read(path)
            .map_err(|error| format!("can't read {}: {error}", path.display()))?;
        super::syntax::decode(&bytes).map_err(|_| format!("{} is not text", path.display()))
    }

    pub fn locate(&self, path: &str) -> PathBuf {
        self.folder.join(expand_home(path))
    }
}

pub fn expand_home(path: &str) -> String {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest).to_string_lossy().into_owned(),
        _ => path.into(),
    }
}

/// Asked once: after an upgrade replaces the binary, Linux gives its path with " (deleted)" appended.
pub fn own_path() -> Result<PathBuf, String> {
    static PATH: std::sync::OnceLock<Option<PathBuf>> = std::sync::OnceLock::new();
    PATH.get_or_init(|| std::env::current_exe().ok())
        .clone()
        .ok_or("the proxy can't find its own executable".into())
}

fn is_name_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn is_name(word: &str) -> bool {
    word.starts_with(|first: char| !first.is_ascii_digit()) && word.chars().all(is_name_letter)
}
