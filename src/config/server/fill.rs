//! Puts one caller's values into a server's entry.
//!
//! A value stays one value. It is percent-encoded in a URL. Anywhere else it is used as it is, or
//! refused if it could leave a folder, become an option, end a quoted string or add a line.

use std::path::PathBuf;

use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config::read::template::{CallerVariable, Part, Template};
use crate::config::{Endpoint, Program, Redactor, Remote, Secret};

const ENCODED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// What one caller gives an entry's variables.
pub struct CallerValues<'a> {
    pub variables: &'a [CallerVariable],
    /// In the order of the variables.
    pub values: &'a [Secret],
}

/// A value that can't stand where its variable does. The value is not shown, as it may be a secret.
#[derive(Debug, thiserror::Error)]
#[error("the value of {variable} can't be used, because it {fault}")]
pub struct UnfitValue {
    variable: CallerVariable,
    fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum Fault {
    #[error("would lead to another folder")]
    LeavesFolder,
    #[error("would be read as an option")]
    Option,
    #[error("has a quote or a backslash")]
    Quote,
    #[error("has a line break or another control character")]
    Control,
    #[error("is too long")]
    TooLong,
}

/// What a template is used as.
#[derive(Clone, Copy, PartialEq)]
enum TemplateUse {
    Argument,
    EnvValue,
    Path,
    Url,
    Header,
}

impl CallerValues<'_> {
    fn pairs(&self) -> impl Iterator<Item = (&CallerVariable, &Secret)> {
        self.variables.iter().zip(self.values)
    }

    fn get(&self, wanted: &CallerVariable) -> &str {
        let found = self.pairs().find(|(variable, _)| *variable == wanted);
        found.map_or("", |(_, value)| value.expose())
    }

    /// Masks the secret values, in each form in which a server may have been given them.
    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        for (_, value) in self.pairs().filter(|(variable, _)| variable.is_secret()) {
            redactor.add(value.expose());
            redactor.add(&utf8_percent_encode(value.expose(), ENCODED_IN_URLS).to_string());
        }
        redactor
    }

    pub fn fill_path(&self, path: &Template) -> Result<PathBuf, UnfitValue> {
        Ok(self.fill(path, TemplateUse::Path)?.to_string().into())
    }

    /// Returns the endpoint with only `${workspace}` left in it, and the headers that have variables.
    pub fn fill_endpoint(&self, endpoint: &Endpoint) -> Result<(Endpoint, HeaderMap), UnfitValue> {
        Ok(match endpoint {
            Endpoint::Program(program) => {
                let program = self.fill_program(program)?;
                (Endpoint::Program(program.into()), HeaderMap::new())
            }
            Endpoint::Remote(remote) => {
                let (remote, headers) = self.fill_remote(remote)?;
                (Endpoint::Remote(remote.into()), headers)
            }
        })
    }

    fn fill_program(&self, program: &Program) -> Result<Program, UnfitValue> {
        let mut filled = program.clone();
        let Program { args, env, cwd, .. } = &mut filled;
        let args = args.iter_mut().map(|arg| (arg, TemplateUse::Argument));
        let env = env.values_mut().map(|value| (value, TemplateUse::EnvValue));
        let cwd = cwd.iter_mut().map(|cwd| (cwd, TemplateUse::Path));
        for (template, place) in args.chain(env).chain(cwd) {
            if template.needs_caller() {
                *template = self.fill(template, place)?;
            }
        }
        Ok(filled)
    }

    fn fill_remote(&self, remote: &Remote) -> Result<(Remote, HeaderMap), UnfitValue> {
        let unfit = |template: &Template, fault| UnfitValue {
            variable: template
                .caller_variables()
                .next()
                .cloned()
                .unwrap_or(CallerVariable::User),
            fault,
        };
        let mut filled = remote.clone();
        for address in &mut filled.addresses {
            if let Some(template) = &address.template {
                let text = self.fill(template, TemplateUse::Url)?.to_string();
                // Values are encoded, so only their length can make it invalid.
                address.url = text.parse().map_err(|_| unfit(template, Fault::TooLong))?;
            }
        }
        let mut headers = HeaderMap::new();
        for (name, template) in &remote.header_templates {
            let text = self.fill(template, TemplateUse::Header)?.to_string();
            let mut value = HeaderValue::from_bytes(text.as_bytes())
                .map_err(|_| unfit(template, Fault::Control))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok((filled, headers))
    }

    fn fill(&self, template: &Template, place: TemplateUse) -> Result<Template, UnfitValue> {
        let parts = template.parts();
        let fill_part = |(index, part): (usize, &Part)| {
            let Part::Caller(variable) = part else {
                return Ok(part.clone());
            };
            let before = outline(&parts[..index]);
            let after = outline(&parts[index + 1..]);
            match fit(self.get(variable), place, &before, &after) {
                Ok(text) => Ok(Part::Text(text)),
                Err(fault) => Err(UnfitValue {
                    variable: variable.clone(),
                    fault,
                }),
            }
        };
        parts.iter().enumerate().map(fill_part).collect()
    }
}

/// The operator's own text, with a stand-in for each variable.
fn outline(parts: &[Part]) -> String {
    let texts = parts.iter().map(|part| match part {
        Part::Text(text) => text,
        Part::Workspace => "/",
        Part::Caller(_) => "_",
    });
    texts.collect()
}

/// Returns the form in which `value` may stand between `before` and `after`.
fn fit(value: &str, place: TemplateUse, before: &str, after: &str) -> Result<String, Fault> {
    let is_whole = before.is_empty() && after.is_empty();
    // A private key has line breaks, and as a variable of its own it can add nothing.
    let may_have_lines = place == TemplateUse::EnvValue && is_whole;
    if value.contains('\0') || (!may_have_lines && value.contains(char::is_control)) {
        return Err(Fault::Control);
    }
    if place == TemplateUse::Argument && before.is_empty() && value.starts_with('-') {
        return Err(Fault::Option);
    }

    // An argument or a variable may hold JSON, in which each string is a thing of its own.
    let own_before = before.rsplit('"').next().unwrap_or_default();
    let own_after = after.split('"').next().unwrap_or_default();
    let place = match place {
        TemplateUse::Argument | TemplateUse::EnvValue if own_before.contains("://") => {
            TemplateUse::Url
        }
        TemplateUse::Argument | TemplateUse::EnvValue
            if own_before.contains('/') || own_after.contains('/') =>
        {
            TemplateUse::Path
        }
        place => place,
    };
    let is_dots = |name: &str| name == "." || name == "..";
    match place {
        // Some gateways decode a path before they resolve its dots.
        TemplateUse::Url if value.split(['/', '\\']).any(is_dots) => Err(Fault::LeavesFolder),
        TemplateUse::Url => Ok(utf8_percent_encode(value, ENCODED_IN_URLS).to_string()),
        TemplateUse::Path if value.contains('/') || is_dots(value) => Err(Fault::LeavesFolder),
        _ if before.contains('"') && value.contains(['"', '\\']) => Err(Fault::Quote),
        _ => Ok(value.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::Fault::*;
    use super::TemplateUse::*;
    use super::*;

    #[test]
    fn a_value_stays_one_value() {
        let json = r#"{"Accept": "a/b", "Authorization": "Bearer $"}"#;
        for (place, template, value, expected) in [
            (Argument, "$", "a b/c", Ok("a b/c")),
            (Argument, "$", "--exec=x", Err(Option)),
            (Argument, "--name=$", "-x", Ok("-x")),
            (Argument, "--root=/data/$", "../bob", Err(LeavesFolder)),
            (Argument, "/my data/team $", "a/b", Err(LeavesFolder)),
            (Argument, "$/notes", "..", Err(LeavesFolder)),
            (Argument, "X-Key: $", "a\r\nX-Admin: 1", Err(Control)),
            (
                Argument,
                "postgres://app:$@db/x",
                "p@ss/w",
                Ok("p%40ss%2Fw"),
            ),
            (EnvValue, "$", "line\nline", Ok("line\nline")),
            (EnvValue, "$", "a\0b", Err(Control)),
            (EnvValue, json, "a/b", Ok("a/b")),
            (EnvValue, json, r#"a", "X-Admin": "1"#, Err(Quote)),
            (Path, "/data/$", "ann@example.com", Ok("ann@example.com")),
            (Path, "/data/.$", ".", Err(LeavesFolder)),
            (Url, "https://h/$/mcp", "a/b?c#d", Ok("a%2Fb%3Fc%23d")),
            (Url, "https://h/$/mcp", "a/../../b", Err(LeavesFolder)),
            (Url, "https://h/?k=$", "a&admin=1", Ok("a%26admin%3D1")),
            (Header, "Bearer $", "a\nb", Err(Control)),
        ] {
            let (before, after) = template.split_once('$').unwrap();
            assert_eq!(
                fit(value, place, before, after),
                expected.map(String::from),
                "{template} {value}"
            );
        }
    }
}
