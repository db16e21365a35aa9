//! Expands variables in strings, in the syntax of every dialect.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::secret::names_a_secret;
use super::sources::read_bounded;
use super::template::{CallerVariable, Part, Template, WORKSPACE_MARK};
use crate::caller::Window;
use crate::config::{InvalidValue, Redactor, Secret, Sources};

/// Environment variables that are not redacted. Their values are not secret, and masking them would
/// hide every path in an error message.
pub const PUBLIC_VARIABLES: [&str; 7] =
    ["HOME", "LANG", "LOGNAME", "PATH", "PWD", "TMPDIR", "USER"];

/// How variables are treated in the entry that is being read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// Expands braced variables anywhere, and `$NAME` only as a whole value or bearer token.
    #[default]
    Resolve,
    /// Like `Resolve`, but also expands `$NAME` in the middle of a string.
    ResolveInline,
    /// Leaves variables as they are written, because a disabled entry needs none of them.
    Keep,
    /// Takes only a caller's variables, because an entry from the admin API must not read the
    /// proxy's environment or files.
    CallerOnly,
}

/// Resolves variables, and records the files and secrets that were read to do so.
#[derive(Default)]
pub struct Variables {
    pub mode: Mode,
    /// The project folder, against which relative paths are resolved.
    pub folder: PathBuf,
    /// What `${workspaceFolder}` means without a window.
    pub workspace_folder: PathBuf,
    /// Whether the entry that is being read has used `workspace_folder`.
    pub has_used_workspace_folder: bool,
    /// If set, the environment and `${workspaceFolder}` are this window's.
    pub window: Option<Arc<Window>>,
    /// The defaults of VS Code's `inputs`.
    pub inputs: HashMap<String, String>,
    pub sources: Sources,
    /// Whether a file that is a pipe counts as unreadable.
    pub skips_pipes: bool,
    pub secrets: Redactor,
}

impl Variables {
    /// Expands the variables in `text`. `$${` stands for a literal `${`.
    pub fn expand(&mut self, text: &str) -> Result<Template, InvalidValue> {
        if text.contains(WORKSPACE_MARK) {
            return Err("a NUL character is not allowed".into());
        }
        if self.mode == Mode::Keep {
            return Ok(Template::literal(text));
        }
        let mut expanded = Template::default();
        let mut rest = text;
        while let Some(start) = rest.find(['$', '{']) {
            expanded.append(Template::literal(&rest[..start]));
            rest = &rest[start..];
            let before = &text[..text.len() - rest.len()];
            let starts_value = matches!(before, "" | "Bearer ");
            if let Some(after) = rest.strip_prefix("$${") {
                expanded.append(Template::literal("${"));
                rest = after;
            } else if let Some((name, after)) = self.placeholder(rest, starts_value)? {
                expanded.append(self.resolve(name.trim())?);
                rest = after;
            } else {
                expanded.append(Template::literal(&rest[..1]));
                rest = &rest[1..];
            }
        }
        expanded.append(Template::literal(rest));
        Ok(expanded)
    }

    /// Returns the variable that `text` starts with, if any, and the text that follows it.
    /// `starts_value` says that `text` is at the start of the string or of a bearer token.
    fn placeholder<'a>(
        &self,
        text: &'a str,
        starts_value: bool,
    ) -> Result<Option<(&'a str, &'a str)>, InvalidValue> {
        const MAX_NESTING: usize = 8;
        let braced = text.strip_prefix("${").or_else(|| {
            text.strip_prefix('{')
                .filter(|inner| inner.starts_with("env:") || inner.starts_with("file:"))
        });
        if let Some(inner) = braced {
            let mut depth: usize = 1;
            let end = inner.find(|letter: char| {
                match letter {
                    '{' => depth += 1,
                    '}' => depth -= 1,
                    _ => {}
                }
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
        let name_length = bare
            .find(|letter| !is_name_letter(letter))
            .unwrap_or(bare.len());
        let (name, after) = bare.split_at(name_length);
        let is_whole_value = starts_value && after.is_empty();
        let is_expanded = self.mode == Mode::ResolveInline || is_whole_value;
        Ok((is_expanded && is_name(name)).then_some((name, after)))
    }

    /// Returns the value of `variable`, which is given without its `$` and braces.
    fn resolve(&mut self, variable: &str) -> Result<Template, InvalidValue> {
        if let Some(variable) = CallerVariable::parse(variable)? {
            return Ok(Part::Caller(variable).into());
        }
        if self.mode == Mode::CallerOnly {
            return Err("variables are not allowed here, but for ${caller:…}, ${header:…} and ${secret:…}; write $${ for a literal ${".into());
        }
        let to_template = |path: &Path| Template::literal(&path.to_string_lossy());
        match variable {
            "workspace" => Ok(Part::Workspace.into()),
            "self" => own_path().map(|path| to_template(&path)),
            "userHome" => std::env::home_dir()
                .map(|home| to_template(&home))
                .ok_or("there is no home folder".into()),
            "workspaceFolder" => Ok(to_template(&self.read_workspace_folder())),
            "workspaceFolderBasename" => {
                let folder = self.read_workspace_folder();
                Ok(to_template(folder.file_name().unwrap_or_default().as_ref()))
            }
            "pathSeparator" | "/" => Ok(Template::literal(std::path::MAIN_SEPARATOR_STR)),
            other => {
                if let Some(path) = other.strip_prefix("file:") {
                    self.resolve_file(path)
                } else if let Some(id) = other.strip_prefix("input:") {
                    self.resolve_input(id)
                } else {
                    self.resolve_env(other.strip_prefix("env:").unwrap_or(other))
                }
            }
        }
    }

    /// Resolves `${file:PATH}` to the file's content. If the path depends on the caller, the file is
    /// read later, for each request.
    fn resolve_file(&mut self, path: &str) -> Result<Template, InvalidValue> {
        let path = self.expand(path)?.without_workspace()?;
        let path = self.locate_template(path);
        let Some(fixed) = path.as_text() else {
            self.sources.secret_paths.push(path.fixed_folder().into());
            return Ok(Part::Caller(CallerVariable::File(path)).into());
        };
        let content = self.read_file(fixed.as_ref())?;
        let content = without_final_line_ending(&content);
        self.secrets.add(content);
        Ok(Template::literal(content))
    }

    /// Resolves VS Code's `${input:ID}` from the environment, or else from the input's default.
    fn resolve_input(&mut self, id: &str) -> Result<Template, InvalidValue> {
        let suffix = id
            .to_uppercase()
            .replace(|letter| !is_name_letter(letter), "_");
        let name = format!("MCP_SIDECAR_INPUT_{suffix}");
        let value = self
            .read_env(&name)
            .or_else(|| self.inputs.get(id).cloned());
        let Some(value) = value else {
            return Err(format!("set {name} for the input {id:?}").into());
        };
        self.secrets.add(&value);
        Ok(Template::literal(&value))
    }

    /// Resolves `NAME` or `NAME:-default`. The default also replaces an empty value.
    fn resolve_env(&mut self, variable: &str) -> Result<Template, InvalidValue> {
        let (name, default) = match variable.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (variable, None),
        };
        if !is_name(name) {
            return Err(format!(
                "${{{name}}} is not a variable; write ${{NAME}} for one from the environment"
            )
            .into());
        }
        match (self.read_env(name), default) {
            (Some(value), _) if !value.is_empty() || default.is_none() => {
                Ok(Template::literal(&value))
            }
            (_, Some(default)) => self.expand(default),
            // A default for a credential would be one that anybody could guess.
            (_, None) if names_a_secret(name) => {
                Err(format!("the variable {name} is not set; set it").into())
            }
            (_, None) => Err(format!(
                "the variable {name} is not set; set it, or write ${{{name}:-default}}"
            )
            .into()),
        }
    }

    /// Reads an environment variable, and marks its value for redaction unless it is public.
    fn read_env(&mut self, name: &str) -> Option<String> {
        let value = match &self.window {
            Some(window) => window.environment.get(name)?.clone(),
            None => std::env::var(name).ok()?,
        };
        if !PUBLIC_VARIABLES.contains(&name) {
            self.secrets.add(&value);
        }
        Some(value)
    }

    fn read_workspace_folder(&mut self) -> Arc<Path> {
        match &self.window {
            Some(window) => window.folder.clone(),
            None => {
                self.has_used_workspace_folder = true;
                self.workspace_folder.as_path().into()
            }
        }
    }

    pub fn may_read_files(&self) -> bool {
        matches!(self.mode, Mode::Resolve | Mode::ResolveInline)
    }

    /// Reads a file that may hold secrets, and so is kept from sandboxed servers.
    pub fn read_file(&mut self, path: &Path) -> Result<String, InvalidValue> {
        self.sources.secret_paths.push(path.into());
        self.read_public_file(path)
    }

    /// Reads a file that the config refers to, and records the file so that it is watched.
    pub fn read_public_file(&mut self, path: &Path) -> Result<String, InvalidValue> {
        if self.skips_pipes && path.exists() && !path.is_file() {
            return Err(format!("{} is read only for a window", path.display()).into());
        }
        let bytes = self
            .sources
            .read(path)
            .map_err(|error| format!("can't read {}: {error}", path.display()))?;
        super::syntax::decode(&bytes).map_err(|_| format!("{} is not text", path.display()).into())
    }

    /// Resolves a path from the config against the home folder or the project folder.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.folder.join(expand_home(path))
    }

    /// Like [`Self::locate`], for a path with variables. One that starts in the workspace stays.
    pub fn locate_template(&self, path: Template) -> Template {
        if path.parts().first() == Some(&Part::Workspace) {
            return path;
        }
        let start = self.locate(path.fixed_start());
        path.with_start(&start.to_string_lossy())
    }
}

/// Reads the file of a [`CallerVariable::File`], as any other `${file:…}` is read.
pub fn read_callers_file(path: &Path) -> io::Result<Secret> {
    let text =
        super::syntax::decode(&read_bounded(path)?).or(Err(io::Error::other("it is not text")))?;
    Ok(Secret::new(without_final_line_ending(&text)))
}

fn without_final_line_ending(content: &str) -> &str {
    match content.strip_suffix('\n') {
        Some(line) => line.strip_suffix('\r').unwrap_or(line),
        None => content,
    }
}

/// Replaces a leading `~/` with the home folder.
pub fn expand_home(path: &str) -> String {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest).to_string_lossy().into_owned(),
        _ => path.into(),
    }
}

/// The path of the proxy's executable. The path is cached because Linux appends " (deleted)" to it
/// once an upgrade has replaced the binary.
pub fn own_path() -> Result<PathBuf, InvalidValue> {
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
