//! What a route is, and how a request finds its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::request::{ApiRequest, Query, read_query};
use super::{ApiResult, Error, bad_request, not_found};
use crate::http::server::{Request, STALL_TIMEOUT};
use crate::ops::Ops;

const MAX_BODY_BYTES: usize = 256 << 10;

pub type Handler = for<'a> fn(&'a Ops, &'a ApiRequest) -> BoxFuture<'a, ApiResult>;
pub type Shape = fn(&mut SchemaGenerator) -> Schema;

/// One method on one path: how it is served, and all that the OpenAPI file says of it.
pub struct Route {
    pub method: Method,
    pub path: &'static str,
    handler: Handler,
    pub reach: Reach,
    pub query: &'static [Query],
    /// The operation's id.
    pub name: &'static str,
    pub summary: &'static str,
    pub notes: Option<&'static str>,
    pub body: Option<Shape>,
    pub answers: Vec<(u16, Option<Shape>)>,
    pub refusals: &'static [u16],
}

/// Which replicas a request concerns.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Here,
    /// The home of the caller that it names.
    Home,
    /// The same, for a tool call. Unlike any other request, that is not safe to repeat.
    CallAtHome,
    All(Merge),
}

/// How the responses of all replicas become one.
#[derive(Clone, Copy, PartialEq)]
pub enum Merge {
    SessionLists,
    CallLists,
    ConfirmationLists,
    ClosedCounts,
    /// One replica has what was asked for, and the others answer 404.
    FromItsHolder,
    AllMustSucceed,
}

impl Route {
    pub fn new(method: Method, path: &'static str, handler: Handler) -> Self {
        Self {
            method,
            path,
            handler,
            reach: Reach::Here,
            query: &[],
            name: "",
            summary: "",
            notes: None,
            body: None,
            answers: Vec::new(),
            refusals: &[],
        }
    }

    /// Serves a request on this replica.
    pub async fn serve(&self, ops: &Ops, request: &ApiRequest) -> ApiResult {
        (self.handler)(ops, request).await
    }

    pub fn named(self, name: &'static str, summary: &'static str) -> Self {
        Self {
            name,
            summary,
            ..self
        }
    }

    pub fn notes(mut self, notes: &'static str) -> Self {
        self.notes = Some(notes);
        self
    }

    pub fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    pub fn query(self, query: &'static [Query]) -> Self {
        Self { query, ..self }
    }

    pub fn body(mut self, shape: Shape) -> Self {
        self.body = Some(shape);
        self
    }

    pub fn answers<T: JsonSchema>(mut self, status: u16) -> Self {
        self.answers.push((status, Some(shape_of::<T>)));
        self
    }

    pub fn answers_nothing(mut self) -> Self {
        self.answers.push((204, None));
        self
    }

    pub fn refuses(self, refusals: &'static [u16]) -> Self {
        Self { refusals, ..self }
    }
}

pub fn shape_of<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

pub struct Router(matchit::Router<Vec<Route>>);

impl Router {
    pub fn new(routes: Vec<Route>) -> Self {
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for route in routes {
            by_path.entry(route.path).or_default().push(route);
        }
        let mut router = matchit::Router::new();
        for (path, routes) in by_path {
            router.insert(path, routes).expect("no two paths overlap");
        }
        Self(router)
    }

    /// Reads a request in full. Its path begins with `prefix`.
    pub async fn read(
        &self,
        request: Request,
        prefix: &str,
    ) -> Result<(&Route, ApiRequest), Error> {
        let (head, body) = request.into_parts();
        let limited = Limited::new(body, MAX_BODY_BYTES);
        let Ok(Ok(body)) = tokio::time::timeout(STALL_TIMEOUT, limited.collect()).await else {
            return Err(bad_request("the body broke off, or is larger than 256 KiB"));
        };
        let whole = head.uri.path_and_query().map_or("", |it| it.as_str());
        let target = whole.strip_prefix(prefix.trim_end_matches('/'));
        self.find(head.method, target.unwrap_or(whole), body.to_bytes())
    }

    pub fn find(
        &self,
        method: Method,
        target: &str,
        body: Bytes,
    ) -> Result<(&Route, ApiRequest), Error> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let found = self.0.at(path.trim_end_matches('/'));
        let found = found.map_err(|_| not_found("there is no such route"))?;
        let Some(route) = found.value.iter().find(|route| route.method == method) else {
            let message = "this route does not take that method";
            return Err(Error(StatusCode::METHOD_NOT_ALLOWED, message.into()));
        };
        let decode = |value| percent_decode_str(value).decode_utf8_lossy().into_owned();
        let segments = found
            .params
            .iter()
            .map(|(name, value)| (name.into(), decode(value)));
        let request = ApiRequest {
            method,
            target: target.into(),
            segments: segments.collect(),
            query: read_query(query, route.query)?,
            body,
        };
        Ok((route, request))
    }
}
