//! Which server a URI belongs to, and how a URI is shown when two servers have it.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Server, View};
use crate::wire::{Json, ListKind, meta};

const ALIAS_SCHEME: &str = "mcp-sidecar://";

pub(super) fn alias(server: &str, uri: &str) -> String {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
    format!(
        "{ALIAS_SCHEME}{}/{uri}",
        utf8_percent_encode(server, ENCODED)
    )
}

impl View {
    /// The server that a list, an alias or a template gives for a URI, and the URI as that server knows it.
    pub fn locate<'a>(&'a self, uri: &'a str) -> Option<(&'a Arc<Server>, &'a str)> {
        if let Some(route) = self
            .find(ListKind::Resources, uri)
            .or_else(|| self.find(ListKind::Templates, uri))
        {
            return Some((&route.server, &route.item.own_name));
        }
        if let Some(server) = self.apps.get(uri) {
            return Some((server, uri));
        }
        if let Some((name, own)) = uri
            .strip_prefix(ALIAS_SCHEME)
            .and_then(|rest| rest.split_once('/'))
            && let Some(server) = self
                .with_resources()
                .find(|it| it.name() == percent_decode_str(name).decode_utf8_lossy())
        {
            return Some((server, own));
        }
        // The template that pins most of the URI down wins; of equals, the first.
        let fits = self
            .routes(ListKind::Templates)
            .iter()
            .filter_map(|route| Some((fit(&route.item.name, uri)?, route)));
        fits.min_by_key(|(fit, _)| std::cmp::Reverse(*fit))
            .map(|(_, route)| (&route.server, uri))
    }

    pub fn with_resources(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.servers.iter().filter(|server| server.has_resources())
    }

    /// The alias of one of `server`'s URIs, if the URI as it is would lead to another server.
    pub fn alias_for(&self, server: &Server, uri: &str) -> Option<String> {
        let leads_astray = server.has_resources()
            && self
                .locate(uri)
                .is_some_and(|(it, _)| it.name() != server.name());
        leads_astray.then(|| alias(server.name(), uri))
    }

    /// Notes whose a tool's MCP App is, since its page need not be in any list. Gives the tool's definition
    /// with the page's URI aliased, if another server has that URI.
    pub(super) fn add_app(&mut self, server: &Arc<Server>, definition: &Json) -> Option<Json> {
        if !server.has_resources() || !definition.text().contains("resourceUri") {
            return None;
        }
        let tool = definition.object()?;
        let metadata = tool.get(meta::META)?.splice_strings(|uri| {
            let is_app = uri.starts_with("ui://");
            if is_app && self.locate(uri).is_none() {
                self.apps.insert(uri.into(), server.clone());
            }
            is_app.then(|| self.alias_for(server, uri))?
        });
        Some(tool.with(meta::META, metadata?).to_json())
    }
}

/// How many bytes of `uri` the template's literal parts match, if they all do. An expression matches anything.
fn fit(template: &str, uri: &str) -> Option<usize> {
    let mut literals = template
        .split('{')
        .enumerate()
        .map(|(at, part)| match at {
            0 => part,
            _ => part.split_once('}').map_or("", |(_, literal)| literal),
        })
        .collect::<Vec<_>>();
    let matched = literals.iter().map(|literal| literal.len()).sum();
    let mut rest = uri.strip_suffix(literals.pop()?)?;
    let Some((first, middle)) = literals.split_first() else {
        return rest.is_empty().then_some(matched);
    };
    rest = rest.strip_prefix(first)?;
    for literal in middle {
        rest = rest.split_once(literal)?.1;
    }
    Some(matched)
}

#[cfg(test)]
mod tests {
    use super::fit;

    #[test]
    fn a_template_fits_by_its_literal_parts() {
        assert_eq!(fit("note://day/{date}", "note://day/5"), Some(11));
        assert_eq!(
            fit("repo://{owner}/{name}/file{/path*}", "repo://a/b/file/x/y"),
            Some(13)
        );
        assert_eq!(fit("note://{id}/data", "note://5/other"), None);
        assert_eq!(fit("note://plain", "x-note://plain"), None);
    }
}
