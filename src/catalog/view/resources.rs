//! Which server a URI belongs to, and how a URI is shown when two servers have it.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::View;
use super::section::Section;
use crate::catalog::Server;
use crate::wire::{Json, ListKind, meta};

const ALIAS_PREFIX: &str = "mcp-sidecar://";

pub const APP_SCHEME: &str = "ui://";

/// A host renders an MCP App only if its URI has that scheme, so its alias keeps it.
const APP_ALIAS_PREFIX: &str = "ui://mcp-sidecar/";

/// A URI that also names its server, for use when another server has the same URI.
pub fn alias(server: &str, uri: &str) -> String {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
    let prefix = if uri.starts_with(APP_SCHEME) {
        APP_ALIAS_PREFIX
    } else {
        ALIAS_PREFIX
    };
    format!("{prefix}{}/{uri}", utf8_percent_encode(server, ENCODED))
}

impl View {
    /// Finds the server that owns a URI, by list, alias or template. Also returns the URI as that
    /// server knows it.
    pub fn locate<'a>(&'a self, uri: &'a str) -> Option<(&'a Arc<Server>, &'a str)> {
        if let Some(route) = self
            .find(ListKind::Resources, uri)
            .or_else(|| self.find(ListKind::Templates, uri))
        {
            return Some((&route.server, &route.item.own_name));
        }
        let mut tool_sections = self.sections(ListKind::Tools);
        if let Some(section) = tool_sections.find(|section| section.apps.contains(uri)) {
            return Some((&section.server, uri));
        }
        if let Some(found) = self.locate_alias(uri) {
            return Some(found);
        }
        // The template whose literal parts match most of the URI wins. In a tie, the first wins.
        let candidates = self
            .routes(ListKind::Templates)
            .filter_map(|route| Some((literal_match_length(&route.item.name, uri)?, route)));
        let (_, best) = candidates.min_by_key(|(matched, _)| std::cmp::Reverse(*matched))?;
        Some((&best.server, uri))
    }

    /// The server that an alias names, and the URI inside the alias.
    pub fn locate_alias<'a>(&'a self, uri: &'a str) -> Option<(&'a Arc<Server>, &'a str)> {
        let rest = uri
            .strip_prefix(ALIAS_PREFIX)
            .or_else(|| uri.strip_prefix(APP_ALIAS_PREFIX))?;
        let (name, own_uri) = rest.split_once('/')?;
        let name = percent_decode_str(name).decode_utf8_lossy();
        let server = self.with_resources().find(|server| server.name() == name)?;
        Some((server, own_uri))
    }

    /// The servers that have resources, or may have some in a caller's own lists.
    pub fn with_resources(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.servers
            .iter()
            .filter(|server| server.may_have_resources())
    }

    /// Whether lists that the caller has yet to get could give a URI to another server.
    pub fn lacks_resource_lists(&self) -> bool {
        self.with_resources().any(|server| !server.is_listed())
    }

    /// The alias of one of `server`'s URIs, if the URI as it is would lead to another server.
    pub fn alias_for(&self, server: &Server, uri: &str) -> Option<String> {
        let resolves_elsewhere = server.has_resources()
            && self
                .locate(uri)
                .is_some_and(|(owner, _)| owner.name() != server.name());
        resolves_elsewhere.then(|| alias(server.name(), uri))
    }

    /// Records which server owns the page of a tool's MCP App, because that page need not be in any
    /// list. If another server has the page's URI, returns the tool's definition with the URI
    /// replaced by an alias.
    pub(super) fn add_app(&self, section: &mut Section, definition: &Json) -> Option<Json> {
        let server = &section.server;
        if !server.has_resources() || !definition.text().contains("resourceUri") {
            return None;
        }
        section.depends_on_others = true;
        let tool = definition.object()?;
        let metadata = tool.get(meta::META)?.splice_strings(|_, uri| {
            if !uri.starts_with(APP_SCHEME) {
                return None;
            }
            if self.locate(uri).is_none() {
                section.apps.insert(uri.into());
            }
            self.alias_for(server, uri)
        });
        Some(tool.with(meta::META, metadata?).to_json())
    }
}

/// How many bytes of `uri` the template's literal parts match, or `None` unless they all match. An
/// expression in braces matches anything.
fn literal_match_length(template: &str, uri: &str) -> Option<usize> {
    let mut literals = template
        .split('{')
        .enumerate()
        .map(|(index, part)| match index {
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
    use super::literal_match_length;

    #[test]
    fn a_template_fits_by_its_literal_parts() {
        assert_eq!(
            literal_match_length("note://day/{date}", "note://day/5"),
            Some(11)
        );
        assert_eq!(
            literal_match_length("repo://{owner}/{name}/file{/path*}", "repo://a/b/file/x/y"),
            Some(13)
        );
        assert_eq!(
            literal_match_length("note://{id}/data", "note://5/other"),
            None
        );
        assert_eq!(literal_match_length("note://plain", "x-note://plain"), None);
    }
}
