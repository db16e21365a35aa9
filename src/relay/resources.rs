//! Resources, prompts and completion, and the links that results hold.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use rmcp::model::ErrorData;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Caller;
use super::job::{Handled, RequestContext, clipped, text_param};
use super::paths::Mount;
use crate::backend::CallerId;
use crate::catalog::{Route, Server, View};
use crate::wire::{Json, ListKind, Object, Reply};

const MAX_LINKS: usize = 50_000;

/// Which server gave a caller a URI that the shared lists don't lead to. URIs are hashed, since some are very long.
pub(super) struct SeenLinks(Mutex<LruCache<LinkKey, (Seen, String)>>);

type LinkKey = (CallerId, [u8; 32]);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    InOwnList,
    InResult,
}

impl Default for SeenLinks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_LINKS)))
    }
}

impl SeenLinks {
    fn note(&self, caller: &Caller, uri: &str, seen: Seen, server: &Server) {
        self.0.lock().insert(
            (caller.lasting_id(), Sha256::digest(uri).into()),
            (seen, server.name().into()),
        );
    }

    pub fn note_listed(&self, caller: &Caller, own: &Arc<View>, shared: &Arc<View>) {
        for Route { server, item } in own
            .routes(ListKind::Resources)
            .iter()
            .filter(|_| !Arc::ptr_eq(own, shared))
        {
            if shared
                .locate(&item.name)
                .is_none_or(|(other, _)| other.name() != server.name())
            {
                self.note(caller, &item.name, Seen::InOwnList, server);
            }
        }
    }

    fn find(&self, caller: &Caller, uri: &str) -> Option<(Seen, String)> {
        self.0
            .lock()
            .get(&(caller.lasting_id(), Sha256::digest(uri).into()))
            .cloned()
    }
}

impl RequestContext {
    /// The server that a URI belongs to, and the URI as that server knows it.
    pub async fn locate(&self, uri: &str) -> Result<(Arc<Server>, String), Reply> {
        let view = self.discovered_view(Duration::MAX).await;
        let view = match view.locate(uri) {
            Some(_) => view,
            None => {
                self.relay
                    .catalog
                    .view_for(self.caller.requester(), ListKind::Templates)
                    .await
            }
        };
        let remembered = self.relay.links.find(&self.caller, uri);
        let as_seen = |place| {
            let (_, name) = remembered.as_ref().filter(|(seen, _)| *seen == place)?;
            Some((
                view.with_resources().find(|server| server.name() == name)?,
                uri,
            ))
        };
        let by_elimination = || {
            Some((view.with_resources().next()?, uri))
                .filter(|_| view.with_resources().count() == 1)
        };
        let found = as_seen(Seen::InOwnList).or_else(|| view.locate(uri));
        let found = found
            .or_else(|| as_seen(Seen::InResult))
            .or_else(by_elimination);
        let missing = || {
            ErrorData::resource_not_found(
                format!("Resource not found: {}", clipped(uri)),
                Some(json!({"uri": uri})),
            )
        };
        found
            .map(|(server, own)| (server.clone(), own.into()))
            .ok_or_else(|| missing().into())
    }

    pub async fn read_resource(&self, mut params: Object) -> Handled {
        let uri = text_param(&params, "uri")?;
        let (server, own_uri) = self.locate(&uri).await?;
        let own_uri = Mount::new(self, &server)
            .and_then(|mount| mount.real(&own_uri))
            .unwrap_or(own_uri);
        if own_uri != uri {
            params.set("uri", own_uri.as_str());
        }
        let mut reply = self.forward(&server, params).await?;
        let view = self.view();
        if let (Reply::Result(result), true) = (
            &mut reply,
            own_uri != uri || view.with_resources().count() > 1,
        ) {
            result.edit_each("contents", |content| match content.str("uri") {
                Some(given) if given != own_uri => self.rewrite_uri(&view, &server, content),
                _ if own_uri != uri => {
                    content.set("uri", uri.as_str());
                    true
                }
                _ => false,
            });
        }
        Ok(reply)
    }

    async fn prompt(&self, name: &str) -> Result<Route, Reply> {
        self.route(ListKind::Prompts, name)
            .await
            .map_err(|why| self.unrouted(ListKind::Prompts, name, &why))
    }

    pub async fn get_prompt(&mut self, mut params: Object) -> Handled {
        let route = self.prompt(&text_param(&params, "name")?).await?;
        if let Some(span) = &mut self.span {
            span.name(&self.method, &route.item.name);
        }
        params.set("name", route.item.own_name.as_str());
        let mut reply = self.forward(&route.server, params).await?;
        if let (Reply::Result(result), Some(view)) =
            (&mut reply, self.view_if_links_matter(&route.server))
        {
            let show = |block: &mut Object| self.rewrite_block(&view, &route.server, block);
            result.edit_each("messages", |message| {
                message.object_mut("content").is_some_and(show)
            });
        }
        Ok(reply)
    }

    pub async fn complete(&self, mut params: Object) -> Handled {
        let reference = params
            .object_mut("ref")
            .filter(|reference| reference.ambiguous_key().is_none());
        let reference =
            reference.ok_or_else(|| Reply::invalid_params("params.ref must be an object."))?;
        let (server, key, own_name) = match reference.str("type").as_deref() {
            Some("ref/prompt") => {
                let route = self.prompt(&text_param(reference, "name")?).await?;
                (route.server, "name", route.item.own_name.clone())
            }
            Some("ref/resource") => self
                .locate(&text_param(reference, "uri")?)
                .await
                .map(|(it, own)| (it, "uri", own))?,
            _ => {
                return Err(Reply::invalid_params(
                    "params.ref.type must be ref/prompt or ref/resource.",
                ));
            }
        };
        reference.set(key, own_name.as_str());
        let reply = self.forward(&server, params).await?;
        // The proxy declares completion for every server, so one without it just has nothing to suggest.
        Ok(match reply.error_code() {
            Some(crate::wire::ErrorCode::METHOD_NOT_FOUND) => Reply::Result(
                Object::default().with("completion", Json::literal(r#"{"values":[]}"#)),
            ),
            _ => reply,
        })
    }

    /// Remembers the links in a tool's result, and aliases those that would lead to another server.
    pub fn rewrite_links(&self, server: &Server, result: &mut Object) {
        let Some(view) = self.view_if_links_matter(server) else {
            return;
        };
        let may_have_links = |content: Json| {
            memchr::memmem::find(content.text().as_bytes(), b"\"resource").is_some()
        };
        if result.get("content").is_some_and(may_have_links) {
            result.edit_each("content", |block| self.rewrite_block(&view, server, block));
        }
    }

    fn view_if_links_matter(&self, server: &Server) -> Option<Arc<View>> {
        server
            .has_resources()
            .then(|| self.view())
            .filter(|view| view.with_resources().nth(1).is_some())
    }

    fn rewrite_block(&self, view: &View, server: &Server, block: &mut Object) -> bool {
        match block.str("type").as_deref() {
            Some("resource_link") => self.rewrite_uri(view, server, block),
            Some("resource") => block
                .object_mut("resource")
                .is_some_and(|resource| self.rewrite_uri(view, server, resource)),
            _ => false,
        }
    }

    fn rewrite_uri(&self, view: &View, server: &Server, holder: &mut Object) -> bool {
        let Some(uri) = holder.str("uri") else {
            return false;
        };
        if view.locate(&uri).is_none() {
            self.relay
                .links
                .note(&self.caller, &uri, Seen::InResult, server);
        }
        let Some(alias) = view.alias_for(server, &uri) else {
            return false;
        };
        holder.set("uri", alias.as_str());
        true
    }
}
