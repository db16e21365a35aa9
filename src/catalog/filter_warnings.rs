//! Warns of tool filters that match nothing. Such a `denyTools` protects nothing.

use super::served::names;
use super::{Server, Snapshot, View};
use crate::config::{Globs, ServerConfig};
use crate::wire::ListKind;

impl Snapshot {
    /// A server's patterns apply to its own tool names, and those of profiles and hooks to the listed
    /// names. A pattern that is written for the wrong kind of name restricts nothing.
    pub async fn filter_warnings(&self, view: &View) -> Vec<String> {
        let mut warnings = Vec::new();
        for server in &view.servers {
            let own = server.filter_warnings().into_iter();
            warnings.extend(own.map(|warning| format!("{}: {warning}", server.name())));
        }
        let mut filters = vec![
            ("the profile's denyTools", &view.profile.deny_tools),
            ("the profile's alwaysList", &view.profile.always_list),
        ];
        // A hook may be meant for a server that the profile leaves out.
        if view.profile.servers.is_none() {
            let of_hooks = self.settings.hooks.iter().flat_map(|hook| &hook.tools);
            filters.extend(of_hooks.map(|globs| ("a hook's tools", globs)));
        }
        let whole_view = self.shared_view().await;
        let tools = whole_view.routes(ListKind::Tools).map(|route| &route.item);
        let names = tools.flat_map(|tool| [tool.name.as_str(), &tool.uncut_name]);
        for (key, globs) in filters {
            for pattern in globs.unmatched(names.clone()) {
                warnings.push(format!(
                    "{key} has {pattern:?}, which matches none of the listed names"
                ));
            }
        }
        warnings
    }
}

impl Server {
    /// There are none until the server's tools are known.
    pub fn filter_warnings(&self) -> Vec<String> {
        if !self.is_listed() {
            return prefixed_filter_warnings(&self.config);
        }
        let names = self.own_names();
        let mut warnings = Vec::new();
        for (key, globs) in filters(&self.config) {
            for pattern in globs.unmatched(names.clone()) {
                let hint = hint(&self.config, pattern).unwrap_or_default();
                warnings.push(format!(
                    "{key} has {pattern:?}, which matches none of its own names{hint}"
                ));
            }
        }
        for name in self.config.override_tools.keys() {
            if !names.clone().any(|own_name| own_name == name) {
                let hint = hint(&self.config, name).unwrap_or_default();
                warnings.push(format!(
                    "overrideTools has {name:?}, which is none of its own names{hint}"
                ));
            }
        }
        warnings
    }
}

/// What can be told without starting the server: that a pattern is written for a listed name.
pub fn prefixed_filter_warnings(config: &ServerConfig) -> Vec<String> {
    let mut warnings = Vec::new();
    for (key, globs) in filters(config) {
        for pattern in globs.patterns() {
            let hint = hint(config, pattern);
            warnings.extend(hint.map(|hint| {
                format!("{key} has {pattern:?}, but it is matched against its own names{hint}")
            }));
        }
    }
    warnings
}

fn filters(config: &ServerConfig) -> impl Iterator<Item = (&'static str, &Globs)> {
    let confirmed = config.confirmation.as_ref().map(|it| &it.tools.globs);
    let filters = [
        config.allow_tools.as_ref(),
        Some(&config.deny_tools),
        confirmed,
    ];
    let keys = ["allowTools", "denyTools", "confirmTools"].into_iter();
    keys.zip(filters)
        .filter_map(|(key, globs)| Some((key, globs?)))
}

fn hint(config: &ServerConfig, pattern: &str) -> Option<String> {
    let prefix = names::prefix(config);
    let own_name = pattern
        .strip_prefix(&prefix)
        .filter(|_| !prefix.is_empty())?;
    Some(format!("; did you mean {own_name:?}?"))
}
