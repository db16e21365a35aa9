//! The `X-Mcp-Tools` header, with which a caller narrows its own list of tools.

use std::collections::HashSet;

use glob::Pattern;
use http::HeaderValue;

use super::Route;
use crate::wire::RpcError;

const MAX_HEADER_BYTES: usize = 4096;
/// Each `*` that doesn't end its glob is a scan of every name, on the thread that serves everyone.
const MAX_INNER_STARS: usize = 32;

/// Unlike the config's globs, these are not compiled. Any caller can send new ones with each
/// request, and an automaton for a few hundred of them takes megabytes.
#[derive(Default)]
pub struct ToolFilter {
    names: HashSet<String>,
    /// Each with its longest fixed part, whose absence rules most names out at little cost.
    patterns: Vec<(String, Pattern)>,
}

impl ToolFilter {
    pub fn parse(value: &HeaderValue) -> Result<Self, RpcError> {
        let invalid =
            |why: &str| RpcError::invalid_params(format!("X-Mcp-Tools is invalid: {why}."));
        // Commas separate the globs here, so they can't also separate alternatives in braces.
        let text = match value.to_str() {
            Ok(text) if text.len() <= MAX_HEADER_BYTES && !text.contains('{') => text,
            _ => return Err(invalid("it takes up to 4096 bytes of ASCII, and no braces")),
        };
        let globs = text.split(',').map(str::trim);
        let inner_stars = globs
            .clone()
            .flat_map(|it| it.trim_end_matches('*').matches('*'));
        if inner_stars.count() > MAX_INNER_STARS {
            return Err(invalid("it takes up to 32 `*` that don't end their glob"));
        }
        let mut filter = Self::default();
        for given in globs {
            if !given.contains(['*', '?', '[']) {
                filter.names.insert(given.into());
                continue;
            }
            let pattern = Pattern::new(&for_names(given)).map_err(|error| invalid(error.msg))?;
            let before_classes = given.split('[').next().unwrap_or_default();
            let fixed = before_classes.split(['*', '?']).max_by_key(|it| it.len());
            filter
                .patterns
                .push((fixed.unwrap_or_default().into(), pattern));
        }
        Ok(filter)
    }

    /// A sign-in always passes, since the tools that the filter names are out of reach without it.
    pub fn allows(&self, tool: &Route) -> bool {
        tool.item.is_sign_in || tool.item.names().any(|name| self.matches(name))
    }

    fn matches(&self, name: &str) -> bool {
        let is_match = |(fixed, pattern): &(String, Pattern)| {
            name.contains(fixed.as_str()) && pattern.matches(name)
        };
        self.names.contains(name) || self.patterns.iter().any(is_match)
    }
}

/// The library is for paths, where `**` means more than `*`, and it has one spelling of "not".
fn for_names(glob: &str) -> String {
    let mut letters: Vec<char> = glob.replace("[^", "[!").chars().collect();
    letters.dedup_by(|next, before| (*before, *next) == ('*', '*'));
    letters.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Globs;

    #[test]
    fn a_pattern_matches_what_it_would_in_the_config() {
        let parts = ["a", "b", "_", "*", "**", "?", "[ab]", "[!a]", "[^b]"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut some_of = |parts: &[&str]| -> String {
                let count = random.usize(1..6);
                (0..count)
                    .map(|_| parts[random.usize(..parts.len())])
                    .collect()
            };
            let (pattern, name) = (some_of(&parts), some_of(&parts[..3]));
            let filter = ToolFilter::parse(&pattern.parse().unwrap()).ok().unwrap();
            let globs = Globs::new(vec![pattern.clone()]).unwrap();
            assert_eq!(
                filter.matches(&name),
                globs.matches(&name),
                "{pattern} {name}"
            );
        }
    }
}
