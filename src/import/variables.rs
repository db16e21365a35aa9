//! Keeps the meaning that an entry's variables have in its client.
//!
//! The proxy resolves them from the window's environment, but some clients withhold variables from
//! what they start. So the client's new entry sets each in `env`, in the client's own words.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regress::Regex;
use serde_json::Value;

use super::clients::Client;
use super::obstacle::Obstacle;

/// Every client passes these on.
const ALWAYS_PASSED: [&str; 3] = ["HOME", "PATH", "USER"];

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{[^{}]*\}|\{(?:env|file):[^{}]*\}|\$[A-Za-z_][A-Za-z0-9_]*")
        .expect("the pattern is valid")
});

pub struct Variables<'a> {
    client: &'a Client,
    are_inline: bool,
    /// Each variable that the client must pass on, with the way in which the entry wrote it.
    pub to_pass: BTreeMap<String, String>,
    pub names_folder: bool,
}

impl<'a> Variables<'a> {
    /// `are_inline` says that the client expands `$NAME` in the middle of a string.
    pub fn new(client: &'a Client, are_inline: bool) -> Self {
        Self {
            client,
            are_inline,
            to_pass: BTreeMap::new(),
            names_folder: false,
        }
    }

    /// Rewrites each string for the proxy's config.
    pub fn carry_over(&mut self, value: &mut Value) -> Result<(), Obstacle> {
        match value {
            Value::String(text) => *text = self.rewrite(text)?,
            Value::Array(items) => items
                .iter_mut()
                .try_for_each(|item| self.carry_over(item))?,
            Value::Object(pairs) => pairs
                .values_mut()
                .try_for_each(|item| self.carry_over(item))?,
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
        Ok(())
    }

    fn rewrite(&mut self, text: &str) -> Result<String, Obstacle> {
        let mut rewritten = String::new();
        let mut done = 0;
        for found in PLACEHOLDER.find_iter(text) {
            let is_whole_value =
                matches!(&text[..found.start()], "" | "Bearer ") && found.end() == text.len();
            rewritten += &text[done..found.start()].replace("${", "$${");
            rewritten += &self.placeholder(&text[found.range()], is_whole_value)?;
            done = found.end();
        }
        Ok(rewritten + &text[done..].replace("${", "$${"))
    }

    fn placeholder(&mut self, written: &str, is_whole_value: bool) -> Result<String, Obstacle> {
        let Some(braced) = written.strip_suffix('}') else {
            if !self.are_inline && !is_whole_value {
                return Ok(written.into());
            }
            let name = &written[1..];
            if !ALWAYS_PASSED.contains(&name) {
                // If the client leaves it as it is, the variable's value will be just this text.
                self.to_pass.insert(name.into(), written.into());
            } else if !self.are_inline {
                return Err(Obstacle::AmbiguousVariable(written.into()));
            }
            return Ok(format!("${{{name}}}"));
        };
        if !self.client.expands_variables && written.starts_with('$') {
            return Ok(format!("${written}"));
        }
        let variable = braced.trim_start_matches(['$', '{']).trim();
        match variable.split_once(':') {
            Some(("input", _)) => return Err(Obstacle::Prompts),
            Some(("file", path)) if path.starts_with(['/', '~']) => {}
            None if variable.starts_with("workspaceFolder") => self.names_folder = true,
            None if matches!(variable, "userHome" | "pathSeparator" | "/") => {}
            _ => self.pass(variable, written)?,
        }
        Ok(written.into())
    }

    fn pass(&mut self, variable: &str, written: &str) -> Result<(), Obstacle> {
        let variable = variable.strip_prefix("env:").unwrap_or(variable);
        let name = variable
            .split_once(":-")
            .map_or(variable, |(name, _default)| name);
        let is_name = !name.is_empty()
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        if !is_name {
            return Err(Obstacle::ClientsVariable(name.into()));
        }
        if !self.client.passes_all_variables && !ALWAYS_PASSED.contains(&name) {
            self.to_pass.entry(name.into()).or_insert(written.into());
        }
        Ok(())
    }
}
