//! Resource links in results. When several servers have resources, a URI alone may not say which
//! server to read it from.

use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::caller::{CallerId, Owner, UserData};
use crate::catalog::{APP_SCHEME, Server, View, alias};
use crate::fairness::FairCache;
use crate::relay::context::RequestContext;
use crate::wire::meta::META;
use crate::wire::{ListKind, Object};

const MAX_LINKS: usize = 50_000;

/// Remembers which server gave a caller a URI that the shared lists don't lead to.
pub struct SeenLinks(Mutex<FairCache<LinkKey, (Sighting, String)>>);

/// A caller and the hash of a URI. Some URIs are too long to keep.
type LinkKey = (CallerId, [u8; 32]);

/// Where a caller has seen a URI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sighting {
    InOwnList,
    InResult,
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

    /// Remembers the resources of a caller's private list that the shared view doesn't lead to.
    pub fn remember_list(&self, caller: &CallerId, own: &Arc<View>, shared: &Arc<View>) {
        if Arc::ptr_eq(own, shared) {
            return;
        }
        for route in own.routes(ListKind::Resources) {
            let uri = &route.item.name;
            let shared_owner = shared.locate(uri).map(|(server, _)| server.name());
            if shared_owner != Some(route.server.name()) {
                self.remember(caller, uri, Sighting::InOwnList, &route.server);
            }
        }
    }

    fn remember(&self, caller: &CallerId, uri: &str, sighting: Sighting, server: &Server) {
        let link = (sighting, server.name().into());
        self.0
            .lock()
            .insert(&caller.owner(), link_key(caller, uri), link, 1);
    }
}

impl UserData for SeenLinks {
    fn forget(&self, owner: &Owner) {
        self.0.lock().retain_of(owner, |_, _| false);
    }
}

fn link_key(caller: &CallerId, uri: &str) -> LinkKey {
    (caller.without_client(), Sha256::digest(uri).into())
}

/// Remembers the URIs in one server's result, and aliases those that would lead to another server.
pub struct LinkRewriter<'a> {
    request: &'a RequestContext,
    server: &'a Server,
    view: Arc<View>,
}

impl<'a> LinkRewriter<'a> {
    pub fn new(request: &'a RequestContext, server: &'a Server) -> Self {
        Self {
            request,
            server,
            view: request.shared_view(),
        }
    }

    /// `None` if no link from this server could lead anywhere else.
    pub fn if_needed(request: &'a RequestContext, server: &'a Server) -> Option<Self> {
        if !server.has_resources() {
            return None;
        }
        Some(Self::new(request, server)).filter(Self::has_several_servers)
    }

    /// Whether the caller's profile has more than one server with resources.
    pub fn has_several_servers(&self) -> bool {
        self.view.with_resources().nth(1).is_some()
    }

    pub fn rewrite_tool_result(&self, result: &mut Object) {
        // A search of the text is far cheaper than splitting the blocks, and most have no link.
        if let Some(content) = result.get("content")
            && memchr::memmem::find(content.text().as_bytes(), b"\"resource").is_some()
        {
            result.edit_each("content", |block| self.rewrite_block(block));
        }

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
        if self.view.locate(uri).is_none() {
            let RequestContext { relay, caller, .. } = self.request;
            let seen_links = &relay.seen_links;
            // A host reads an App's page again when it shows an earlier result, so the page stays
            // with the server that named it first.
            let is_another_servers_page = uri.starts_with(APP_SCHEME)
                && seen_links
                    .find(&caller.id, uri)
                    .is_some_and(|(_, owner)| owner != self.server.name());
            if is_another_servers_page {
                return Some(alias(self.server.name(), uri));
            }
            seen_links.remember(&caller.id, uri, Sighting::InResult, self.server);
        }
        let alias = self.view.alias_for(self.server, uri);
        if alias.is_none() && self.view.has_placeholders() && self.view.locate(uri).is_some() {
            // One of the caller's own lists may have the URI too, and must not take it from this server.
            let RequestContext { relay, caller, .. } = self.request;
            relay
                .seen_links
                .remember(&caller.id, uri, Sighting::InOwnList, self.server);
        }
        alias
    }
}
