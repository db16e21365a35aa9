//! A string from a server's entry, with the variables that are known only when a session opens.

use std::fmt;
use std::path::Path;

use http::HeaderName;

use crate::config::InvalidValue;

/// Stands for `${workspace}` where a template has to be one string. No argument or path can hold it.
pub const WORKSPACE_MARK: &str = "\0";

/// A string in which the variables of the environment and of plain files have been resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Never empty, and never next to another text.
    Text(String),
    Workspace,
    Caller(CallerVariable),
}

/// A variable whose value depends on who is calling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallerVariable {
    Tenant,
    User,
    Thread,
    /// A header of the client's request.
    Header(HeaderName),
    /// One of the user's stored secrets.
    Secret(String),
    /// The content of a file whose path has such variables in it.
    File(Template),
}

impl CallerVariable {
    /// Reads a variable that is given without its `$` and braces. `None` if it is of another kind.
    pub(in crate::config) fn parse(variable: &str) -> Result<Option<Self>, InvalidValue> {
        Ok(Some(match variable.split_once(':') {
            // `${secret:-x}` is the environment's variable `secret`, with a default.
            Some((_, name)) if name.starts_with('-') => return Ok(None),
            Some(("caller", "tenant")) => Self::Tenant,
            Some(("caller", "user")) => Self::User,
            Some(("caller", "thread")) => Self::Thread,
            Some(("caller", _)) => return Err("${caller:…} takes user, thread or tenant".into()),
            Some(("header", name)) => Self::Header(
                name.parse()
                    .or(Err("${header:…} takes the name of a header"))?,
            ),
            Some(("secret", name)) => Self::Secret(check_secret_name(name)?.into()),
            _ => return Ok(None),
        }))
    }

    /// Whether the value must be kept out of logs and errors.
    pub fn is_secret(&self) -> bool {
        !matches!(self, Self::Tenant | Self::User | Self::Thread)
    }
}

pub fn check_secret_name(name: &str) -> Result<&str, InvalidValue> {
    const MAX_LENGTH: usize = 128;
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_');
    if starts_well && name.len() <= MAX_LENGTH && name.chars().all(is_allowed) {
        return Ok(name);
    }
    Err(format!("a secret's name has up to {MAX_LENGTH} letters, digits, _, - and ., and starts with neither - nor .").into())
}

impl Template {
    /// Takes `text` without expanding it. NULs are removed so that none is read as `${workspace}`.
    pub(in crate::config) fn literal(text: &str) -> Self {
        Part::Text(text.replace(WORKSPACE_MARK, "")).into()
    }

    /// The reverse of `with_workspace(WORKSPACE_MARK)`.
    pub(in crate::config) fn from_marked(text: &str) -> Self {
        let pieces = text
            .split(WORKSPACE_MARK)
            .flat_map(|text| [Part::Workspace, Part::Text(text.into())]);
        pieces.skip(1).collect()
    }

    pub(in crate::config) fn parts(&self) -> &[Part] {
        &self.0
    }

    pub(in crate::config) fn append(&mut self, other: Self) {
        other.0.into_iter().for_each(|part| self.push(part));
    }

    fn push(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Text(text)) if text.is_empty() => {}
            (Some(Part::Text(last)), Part::Text(text)) => last.push_str(&text),
            (_, part) => self.0.push(part),
        }
    }

    /// The string with `workspace` in place of each `${workspace}`. A caller's variable is shown as
    /// it is written.
    pub fn with_workspace(&self, workspace: &str) -> String {
        self.render(str::to_owned, workspace, CallerVariable::to_string)
    }

    /// The text that would be read as this template.
    pub(in crate::config) fn written(&self) -> String {
        let escape = |text: &str| text.replace("${", "$${");
        self.render(escape, "${workspace}", CallerVariable::to_string)
    }

    /// The string with what `show` makes of each caller's variable. It must have no `${workspace}`.
    pub(in crate::config) fn with_variables(
        &self,
        show: impl FnMut(&CallerVariable) -> String,
    ) -> String {
        self.render(str::to_owned, "", show)
    }

    fn render(
        &self,
        write_text: impl Fn(&str) -> String,
        workspace: &str,
        mut write_variable: impl FnMut(&CallerVariable) -> String,
    ) -> String {
        let write = |part: &Part| match part {
            Part::Text(text) => write_text(text),
            Part::Workspace => workspace.into(),
            Part::Caller(variable) => write_variable(variable),
        };
        self.0.iter().map(write).collect()
    }

    /// The string, if it has no variables left.
    pub fn as_text(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// The text before the first variable.
    pub(in crate::config) fn fixed_start(&self) -> &str {
        match self.0.first() {
            Some(Part::Text(text)) => text,
            _ => "",
        }
    }

    pub fn needs_workspace(&self) -> bool {
        self.0.contains(&Part::Workspace)
    }

    pub(in crate::config) fn caller_variables(&self) -> impl Iterator<Item = &CallerVariable> {
        self.0.iter().filter_map(|part| match part {
            Part::Caller(variable) => Some(variable),
            _ => None,
        })
    }

    pub(in crate::config) fn needs_caller(&self) -> bool {
        self.caller_variables().next().is_some()
    }

    /// Refuses `${workspace}`, for a setting in which it has no meaning.
    pub(in crate::config) fn without_workspace(self) -> Result<Self, InvalidValue> {
        if self.needs_workspace() {
            return Err("${workspace} works only in `command`, `args`, `env` and `cwd`".into());
        }
        Ok(self)
    }

    /// Returns the finished string, for a setting that is the same for every session.
    pub(in crate::config) fn into_text(self) -> Result<String, InvalidValue> {
        if let Some(variable) = self.caller_variables().next() {
            return Err(format!(
                "{variable} works only in a server's `args`, `env`, `cwd`, `headers` and `url`"
            )
            .into());
        }
        Ok(self.without_workspace()?.to_string())
    }

    /// Without the white space at both ends.
    pub(in crate::config) fn trimmed(mut self) -> Self {
        if let Some(Part::Text(text)) = self.0.first_mut() {
            *text = text.trim_start().into();
        }
        if let Some(Part::Text(text)) = self.0.last_mut() {
            *text = text.trim_end().into();
        }
        self.0.into_iter().collect()
    }

    /// Replaces the text before the first variable.
    pub(in crate::config) fn with_start(self, start: &str) -> Self {
        let skipped = usize::from(!self.fixed_start().is_empty());
        [Part::Text(start.into())]
            .into_iter()
            .chain(self.0.into_iter().skip(skipped))
            .collect()
    }

    /// For a path, the folder that holds whatever the variables may make of it.
    pub(in crate::config) fn fixed_folder(&self) -> &Path {
        let start = self.fixed_start();
        Path::new(&start[..start.rfind('/').map_or(0, |slash| slash + 1)])
    }
}

impl FromIterator<Part> for Template {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let mut template = Self::default();
        parts.into_iter().for_each(|part| template.push(part));
        template
    }
}

impl From<Part> for Template {
    fn from(part: Part) -> Self {
        Self::from_iter([part])
    }
}

/// This form is part of the fingerprint under which lists are saved.
impl serde::Serialize for Template {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.with_workspace(WORKSPACE_MARK))
    }
}

impl fmt::Display for Template {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.with_workspace("${workspace}"))
    }
}

impl fmt::Display for CallerVariable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant => formatter.write_str("${caller:tenant}"),
            Self::User => formatter.write_str("${caller:user}"),
            Self::Thread => formatter.write_str("${caller:thread}"),
            Self::Header(name) => write!(formatter, "${{header:{name}}}"),
            Self::Secret(name) => write!(formatter, "${{secret:{name}}}"),
            Self::File(path) => write!(formatter, "${{file:{path}}}"),
        }
    }
}
