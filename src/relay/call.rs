//! A tool call, from its name to its reply.

use super::forward::{Forwarding, Outgoing};
use super::idempotency::IdempotentCall;
use super::job::{Handled, RequestContext, text_param};
use super::lists::RouteError;
use super::paths::Mount;
use super::recorder::CallRecorder;
use crate::backend::{CallerId, ForwardedHeaders};
use crate::catalog::{CALL_TOOL, Route, SEARCH_TOOL, Server};
use crate::config::Settings;
use crate::policy::hooks::{self, HookRequest};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Era, Failure, Json, ListKind, Object, Reply, era, meta};

impl RequestContext {
    pub async fn call_tool(&mut self, mut params: Object) -> Handled {
        let settings = self.relay.catalog.settings();
        let is_wrapped = settings
            .profiles
            .get(&self.caller.id.profile)
            .is_some_and(|profile| profile.search);
        let mut name = text_param(&params, "name")?;
        let is_direct = is_wrapped && name != CALL_TOOL;
        if is_wrapped && !is_direct {
            name = unwrap_call(&mut params)?;
        }
        let mut recorder = CallRecorder::open(&self.relay, &self.caller, &name, &params);
        if is_direct {
            let (Ok(reply) | Err(reply)) = Box::pin(self.search(&name, &params)).await;
            return Ok(self.settle(recorder, reply));
        }

        let routed = self.route(ListKind::Tools, &name).await;
        if let Ok(route) = &routed {
            recorder.routed(route.into(), self.span.as_mut());
        }
        let checked = routed
            .iter()
            .filter(|_| !is_wrapped)
            .try_for_each(|it| self.check_marked_params(it, &params));
        let key = match checked.and_then(|()| self.idempotency_key(&name, &params)) {
            Ok(key) => key,
            Err(refusal) => return Err(self.settle(recorder, refusal)),
        };

        // A call that has been admitted once needs no route and isn't judged again: a refusal would say that it
        // had not run.
        let ended = match (
            key.as_ref()
                .and_then(|key| self.relay.idempotent_calls.find(key)),
            &routed,
        ) {
            (Some(known), _) => {
                if let Some(target) = known.target().filter(|_| routed.is_err()) {
                    recorder.routed(target.clone(), self.span.as_mut());
                }
                Box::pin(self.join(known)).await
            }
            (None, Err(why)) => return Err(self.turn_away(&name, why, recorder)),
            (None, Ok(route)) => match (self.admit(&settings, route, &mut params).await, key) {
                (Err(refusal), _) => Err(refusal),
                (Ok(forwarded), None) => self.run_tool(route, params, &forwarded, None).await,
                (Ok(forwarded), Some(key)) => {
                    Box::pin(self.run_keyed(key, route, params, forwarded)).await
                }
            },
        };
        recorder.close(ended.as_ref(), self.span.as_mut());
        ended.map_err(|failure| failure.reply(&self.method, recorder.server(), recorder.tool()))
    }

    /// Gives the headers that go with the call.
    async fn admit(
        &self,
        settings: &Settings,
        route: &Route,
        params: &mut Object,
    ) -> Result<ForwardedHeaders, Failure> {
        let CallerId { profile, user, .. } = &self.caller.id;
        if let Some(limit) = settings
            .profiles
            .get(profile)
            .and_then(|profile| profile.rate_limit)
        {
            self.relay.rates.admit(profile, user, limit)?;
        }
        let mut forwarded = route.server.forwarded_headers(&self.caller.headers);
        if !settings.hooks.is_empty() {
            Box::pin(self.consult_hooks(settings, route, params, &mut forwarded)).await?;
        }
        Ok(forwarded)
    }

    /// Ends a call that the proxy answers by itself.
    fn settle(&mut self, mut recorder: CallRecorder, reply: Reply) -> Reply {
        recorder.close(Ok(&reply), self.span.as_mut());
        reply
    }

    /// Sends an admitted call, and shapes its result.
    pub async fn run_tool(
        &self,
        route: &Route,
        mut params: Object,
        forwarded: &ForwardedHeaders,
        keyed: Option<&IdempotentCall>,
    ) -> Result<Reply, Failure> {
        let (server, header_params) = (&route.server, &*route.item.header_params);
        let mount = Mount::new(self, server);
        params.set("name", route.item.own_name.as_str());
        if let Some(mount) = &mount {
            mount.inward(&mut params);
        }

        let mut reply = Forwarding::new(self, server, keyed)
            .send(Outgoing {
                params,
                forwarded,
                header_params,
            })
            .await?;
        if let Reply::Result(result) = &mut reply {
            self.rewrite_content(server, mount, result).await;
            self.rewrite_task(server, result);
        }
        Ok(reply)
    }

    /// Gives the paths and links in a tool's result the forms that lead back.
    pub async fn rewrite_content(
        &self,
        server: &Server,
        mount: Option<Mount>,
        result: &mut Object,
    ) {
        if let Some(mount) = mount {
            Box::pin(mount.outward(result)).await;
        }
        self.rewrite_links(server, result);
    }

    fn turn_away(&mut self, name: &str, why: &RouteError, mut recorder: CallRecorder) -> Reply {
        let reply = self.unrouted(ListKind::Tools, name, why);
        match why {
            RouteError::Unlisted(server, failure) => {
                recorder.unlisted(server.metrics.clone());
                recorder.close(Err(failure), self.span.as_mut());
            }
            RouteError::Unknown | RouteError::Disabled(_) => {
                self.relay.metrics.rejected(Rejection::UnknownTool);
                recorder.close(Ok(&reply), self.span.as_mut());
            }
        }
        reply
    }

    /// A modern HTTP client's `Mcp-Param-*` headers must say what its arguments say.
    fn check_marked_params(&self, route: &Route, params: &Object) -> Result<(), Reply> {
        let is_checked = self.caller.era() == Era::Modern && self.caller.client.is_none();
        match route
            .item
            .header_params
            .iter()
            .find(|marked| is_checked && !marked.matches_arguments(params, &self.caller.headers))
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
        forwarded: &mut ForwardedHeaders,
    ) -> Result<(), Failure> {
        let id = &self.caller.id;
        let applies = |(_, hook): &(usize, &crate::config::Hook)| {
            hook.tools.as_ref().is_none_or(|tools| route.matches(tools))
        };
        for (number, hook) in settings.hooks.iter().enumerate().filter(applies) {
            let arguments = params.get("arguments").unwrap_or(Json::EMPTY_OBJECT);
            let (server, tool) = (route.server.name(), route.item.own_name.as_str());
            let inquiry = HookRequest {
                server,
                tool,
                arguments,
                profile: &id.profile,
                user: &id.user,
                thread: &id.thread,
            };
            let amendment = hooks::consult(
                self.relay.catalog.http_client(),
                hook,
                number,
                &inquiry,
                settings.max_message_bytes,
            )
            .await?;
            if let Some(arguments) = amendment.arguments {
                params.set("arguments", arguments);
            }
            for (header, value) in amendment.headers {
                forwarded.retain(|(earlier, _)| earlier.name != header.name);
                forwarded.push((header, value));
            }
        }
        Ok(())
    }

    /// In a profile with `search`, the only tool that is called directly.
    async fn search(&self, name: &str, params: &Object) -> Handled {
        if name != SEARCH_TOOL {
            let name = super::job::clipped(name);
            return Err(Reply::invalid_params(format!(
                "Unknown tool: {name}. This profile runs tools through {CALL_TOOL}."
            )));
        }
        let arguments = params.object("arguments").unwrap_or_default();
        let query = arguments
            .str("query")
            .ok_or_else(|| Reply::invalid_params("search_tools needs a query, as a string."))?;
        let limit = arguments
            .decode::<f64>("limit")
            .map_or(5, |limit| limit.clamp(1.0, 50.0) as usize);
        let view = self.own_view(ListKind::Tools).await;
        let is_shown = |route: &&Route| {
            self.caller
                .tool_filter
                .as_ref()
                .is_none_or(|globs| route.matches(globs))
        };
        let found = view
            .search(&query)
            .filter(is_shown)
            .take(limit)
            .map(|route| &route.item.definition);
        let found = Object::default()
            .with("tools", Json::array(found))
            .to_json();
        let content = Json::array([&era::text_block(found.text()).to_json()]);
        Ok(Reply::Result(
            Object::default()
                .with("content", content)
                .with("structuredContent", found),
        ))
    }

    /// What only the proxy may say to a server, or only a client to the proxy.
    pub fn strip_own_meta(&self, params: &mut Object) {
        let is_own = |key: &str| {
            key.starts_with(meta::OWN_PREFIX) || crate::wire::same_key(key, meta::HEADERS)
        };
        meta::remove(params, is_own);
        if let Some(span) = &self.span {
            span.propagate(params);
        }
    }
}

/// Makes a `call_tool` call the call that it wraps. Returns that tool's name.
fn unwrap_call(params: &mut Object) -> Result<String, Reply> {
    let wrapped = params.object("arguments").unwrap_or_default().into_owned();
    params.set(
        "arguments",
        wrapped
            .get("arguments")
            .filter(|it| *it != Json::NULL)
            .unwrap_or(Json::EMPTY_OBJECT),
    );
    wrapped
        .str("name")
        .map(String::from)
        .ok_or_else(|| Reply::invalid_params("call_tool needs a name, as a string."))
}
