//! Resource links in results. When several servers have resources, a URI alone may not say which
//! server to read it from.

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::caller::{CallerId, UserData, Users};
use crate::catalog::{APP_SCHEME, Server, View, alias};
use crate::fairness::FairCache;
use crate::relay::context::RequestContext;
use crate::wire::Object;
use crate::wire::meta::META;

const MAX_LINKS: usize = 50_000;

/// Remembers which server gave a caller a URI that her lists don't lead to, or may not for long.
pub struct SeenLinks(Mutex<FairCache<LinkKey, (Sighting, String)>>);

/// A caller and the hash of a URI. Some URIs are too long to keep.
type LinkKey = (CallerId, [u8; 32]);

/// How a URI that a caller has seen ranks against the lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sighting {
    /// A list that came later must not take the URI from its server.
    BeforeLists,
    AfterLists,
}

impl Default for SeenLinks {
    fn default() -> Self {
        Self(Mutex::new(FairCache::new(MAX_LINKS)))
    }
}

impl SeenLinks {
    /// Returns where the caller saw the URI, and the name of the server that gave it.
    pub fn find(&self, caller: &CallerId, uri: &str) -> Option<(Sighting, String)> {
        self.0
            .lock()
            .get(&caller.owner(), &link_key(caller, uri))
            .cloned()
    }

    fn remember(&self, caller: &CallerId, uri: &str, sighting: Sighting, server: &Server) {
        let link = (sighting, server.name().into());
        self.0
            .lock()
            .insert(&caller.owner(), link_key(caller, uri), link, 1);
    }
}

impl UserData for SeenLinks {
    fn forget(&self, users: &Users) {
        self.0.lock().forget(users);
    }
}

fn link_key(caller: &CallerId, uri: &str) -> LinkKey {
    (caller.without_client(), Sha256::digest(uri).into())
}

/// Remembers the URIs in one server's result, and aliases those that would lead to another server.
pub struct LinkRewriter<'a> {
    request: &'a RequestContext,
    server: &'a Server,
    view: &'a View,
}

impl<'a> LinkRewriter<'a> {
    pub fn new(request: &'a RequestContext, server: &'a Server, view: &'a View) -> Self {
        Self {
            request,
            server,
            view,
        }
    }

    /// A search of the text is far cheaper than splitting the blocks, and most results have no link.
    pub fn may_have_links(result: &Object) -> bool {
        let has = |key, text: &str| {
            let value = result.get(key);
            value.is_some_and(|it| {
                memchr::memmem::find(it.text().as_bytes(), text.as_bytes()).is_some()
            })
        };
        has("content", "\"resource") || has(META, "ui:")
    }

    /// Whether the caller's profile has more than one server with resources.
    pub fn has_several_servers(&self) -> bool {
        self.view.with_resources().nth(1).is_some()
    }

    pub fn rewrite_tool_result(&self, result: &mut Object) {
        result.edit_each("content", |block| self.rewrite_block(block));

        // A result may name the page of an MCP App that no list has.
        let alias_for_app = |text: &str| text.starts_with(APP_SCHEME).then(|| self.follow(text))?;
        if let Some(metadata) = result
            .get(META)
            .and_then(|metadata| metadata.splice_strings(|_, text| alias_for_app(text)))
        {
            result.set(META, metadata);
        }
    }

    /// Returns whether the content block has changed.
    pub fn rewrite_block(&self, block: &mut Object) -> bool {
        let holder = match block.str("type").as_deref() {
            Some("resource_link") => Some(block),
            Some("resource") => block.object_mut("resource"),
            _ => None,
        };
        holder.is_some_and(|holder| self.rewrite_uri(holder))
    }

    /// Returns whether the `uri` of `holder` has changed.
    pub fn rewrite_uri(&self, holder: &mut Object) -> bool {
        let Some(alias) = holder.str("uri").and_then(|uri| self.follow(&uri)) else {
            return false;
        };
        holder.set("uri", alias.as_str());
        true
    }

    /// Sees to it that a URI leads back to this server. Returns an alias if it takes one.
    fn follow(&self, uri: &str) -> Option<String> {
        let (seen_links, caller) = (&self.request.relay.seen_links, &self.request.caller);
        if self.view.locate(uri).is_none() {
            // A host reads an App's page again when it shows an earlier result, so the page stays
            // with the server that named it first.
            let is_another_servers_page = uri.starts_with(APP_SCHEME)
                && seen_links
                    .find(&caller.id, uri)
                    .is_some_and(|(_, owner)| owner != self.server.name());
            if is_another_servers_page {
                return Some(alias(self.server.name(), uri));
            }
            seen_links.remember(&caller.id, uri, Sighting::AfterLists, self.server);
        }
        let alias = self.view.alias_for(self.server, uri);
        if alias.is_none() && self.view.lacks_resource_lists() && self.view.locate(uri).is_some() {
            // One of the caller's own lists may have the URI too, and must not take it from this server.
            seen_links.remember(&caller.id, uri, Sighting::BeforeLists, self.server);
        }
        alias
    }
}
