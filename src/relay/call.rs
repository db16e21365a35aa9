//! A tool call, from its name to its reply.

use std::sync::Arc;

use super::account::Account;
use super::forward::{Forwarding, Outgoing};
use super::job::{Handled, Job, text_param};
use super::keyed::Keyed;
use super::lists::Unrouted;
use super::paths::Mount;
use crate::catalog::{CALL_TOOL, Route, SEARCH_TOOL};
use crate::config::Settings;
use crate::link::Forwarded;
use crate::policy::hooks::{self, Inquiry};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Era, Failure, Json, ListKind, Object, Reply, era, meta};

impl Job {
    pub async fn call_tool(&mut self, mut params: Object) -> Handled {
        let snapshot = self.relay.catalog.snapshot();
        let (settings, profile) = (&snapshot.settings, snapshot.settings.profiles.get(&self.caller.id.profile));
        let is_wrapped = profile.is_some_and(|profile| profile.search);
        if is_wrapped && params.str("name").as_deref() == Some(SEARCH_TOOL) {
            return Box::pin(self.search(&params)).await;
        }
        let name = if is_wrapped { unwrap_call(&mut params)? } else { text_param(&params, "name")? };
        let mut account = Account::open(&self.relay, &self.caller, &name, &params);

        let route = match self.route(ListKind::Tools, &name).await {
            Ok(route) => route,
            Err(why) => return Err(self.turn_away(&name, &why, account)),
        };
        account.routed(&route, self.span.as_mut());
        let checked = if is_wrapped { Ok(()) } else { self.check_marked_params(&route, &params) };
        let key = checked.and_then(|()| self.idempotency_key(&route, &params));
        let key = key.inspect_err(|refusal| account.close(Ok(refusal), self.span.as_mut()))?;

        let admitted = match profile.and_then(|profile| profile.rate_limit) {
            Some(limit) => self.relay.rates.admit(&self.caller.id.profile, &self.caller.id.user, limit),
            None => Ok(()),
        };
        let mut forwarded = route.server.forwarded(&self.caller.headers);
        let admitted = match admitted {
            Ok(()) if !settings.hooks.is_empty() => {
                Box::pin(self.consult_hooks(settings, &route, &mut params, &mut forwarded)).await
            }
            admitted => admitted,
        };

        params.set("name", route.item.own_name.as_str());
        let ended = match (admitted, key) {
            (Err(refusal), _) => Err(refusal),
            (Ok(()), None) => self.run_tool(&route, params, &forwarded, None).await,
            (Ok(()), Some(key)) => Box::pin(self.run_keyed(key, &route, params, forwarded)).await,
        };
        account.close(ended.as_ref(), self.span.as_mut());
        ended.map_err(|failure| failure.reply(&self.method, Some(route.server.name()), Some(&route.item.own_name)))
    }

    /// Sends an admitted call, and shapes its result.
    pub async fn run_tool(
        &self,
        route: &Route,
        params: Object,
        forwarded: &Forwarded,
        keyed: Option<&Keyed>,
    ) -> Result<Reply, Failure> {
        let (server, marked_params) = (&route.server, &*route.item.marked_params);
        let mut forwarding = Forwarding::new(self, server, keyed);
        let mount_as = self.relay.catalog.settings().workspaces.as_ref().and_then(|it| it.mount_as.clone());
        let mount = mount_as.and_then(|mount_as| Mount::new(server, &self.caller, mount_as));
        let params = if let Some(mount) = &mount { mount.inward(params) } else { params };

        let mut reply = forwarding.send(Outgoing { params, forwarded, marked_params }).await?;
        if let Reply::Result(result) = &mut reply {
            if let Some(mount) = mount {
                Box::pin(mount.outward(result)).await;
            }
            self.show_links(server, result);
            self.show_task(server, result);
        }
        Ok(reply)
    }

    fn turn_away(&mut self, name: &str, why: &Unrouted, mut account: Account) -> Reply {
        let reply = self.unrouted(ListKind::Tools, name, why);
        match why {
            Unrouted::Unlisted(server, failure) => {
                account.unlisted(server);
                account.close(Err(failure), self.span.as_mut());
            }
            Unrouted::Unknown | Unrouted::Disabled(_) => {
                self.relay.metrics.rejected(Rejection::UnknownTool);
                account.close(Ok(&reply), self.span.as_mut());
            }
        }
        reply
    }

    /// A modern HTTP client's `Mcp-Param-*` headers must say what its arguments say.
    fn check_marked_params(&self, route: &Route, params: &Object) -> Result<(), Reply> {
        let is_checked = self.caller.era() == Era::Modern && self.caller.client.is_none();
        match route.item.marked_params.iter().find(|marked| is_checked && !marked.agrees(params, &self.caller.headers))
        {
            Some(marked) => Err(Reply::header_mismatch(marked.name.as_str())),
            None => Ok(()),
        }
    }

    async fn consult_hooks(
        &self,
        settings: &Settings,
        route: &Route,
        params: &mut Object,
        forwarded: &mut Forwarded,
    ) -> Result<(), Failure> {
        let id = &self.caller.id;
        let applies =
            |(_, hook): &(usize, &crate::config::Hook)| hook.tools.as_ref().is_none_or(|tools| route.matches(tools));
        for (number, hook) in settings.hooks.iter().enumerate().filter(applies) {
            let arguments = params.get("arguments").unwrap_or(Json::EMPTY_OBJECT);
            let (server, tool) = (route.server.name(), route.item.own_name.as_str());
            let inquiry = Inquiry { server, tool, arguments, profile: &id.profile, user: &id.user, thread: &id.thread };
            let amendment =
                hooks::consult(self.relay.catalog.web(), hook, number, &inquiry, settings.max_message_bytes).await?;
            amendment.arguments.into_iter().for_each(|arguments| params.set("arguments", arguments));
            for (header, value) in amendment.headers {
                forwarded.retain(|(earlier, _)| earlier.name != header.name);
                forwarded.push((header, value));
            }
        }
        Ok(())
    }

    async fn search(&self, params: &Object) -> Handled {
        let arguments = params.object("arguments").unwrap_or_default();
        let query =
            arguments.str("query").ok_or_else(|| Reply::invalid_params("search_tools needs a query, as a string."))?;
        let limit = arguments.decode::<f64>("limit").map_or(5, |limit| limit.clamp(1.0, 50.0) as usize);
        let view: Arc<_> = self.own_view(ListKind::Tools).await;
        let is_shown = |route: &&Route| self.caller.narrowing.as_ref().is_none_or(|globs| route.matches(globs));
        let found = view.search(&query).filter(is_shown).take(limit).map(|route| &route.item.definition);
        let found = Object::default().with("tools", Json::array(found)).to_json();
        let content = Json::array([&era::text_block(found.text()).to_json()]);
        Ok(Reply::Result(Object::default().with("content", content).with("structuredContent", found)))
    }

    /// What only the proxy may say to a server, or only a client to the proxy.
    pub fn strip_own_meta(&self, params: &mut Object) {
        let is_own = |key: &str| key.starts_with(meta::OWN_PREFIX) || crate::wire::same_key(key, meta::HEADERS);
        // A parser that ignores letter case would take `_Meta` for `_meta`.
        params.retain(|key| key == meta::META || !crate::wire::same_key(key, meta::META));
        meta::remove(params, is_own);
        self.span.iter().for_each(|span| span.propagate(params));
    }
}

/// Makes a `call_tool` call the call that it wraps. Returns that tool's name.
fn unwrap_call(params: &mut Object) -> Result<String, Reply> {
    let name = text_param(params, "name")?;
    if name != CALL_TOOL {
        let name = super::job::clipped(&name);
        return Err(Reply::invalid_params(format!(
            "Unknown tool: {name}. This profile runs tools through {CALL_TOOL}."
        )));
    }
    let wrapped = params.object("arguments").unwrap_or_default().into_owned();
    params.set("arguments", wrapped.get("arguments").filter(|it| *it != Json::NULL).unwrap_or(Json::EMPTY_OBJECT));
    wrapped.str("name").map(String::from).ok_or_else(|| Reply::invalid_params("call_tool needs a name, as a string."))
}
