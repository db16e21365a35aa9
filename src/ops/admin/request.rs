//! A request that has been read in full.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Error, bad_request};
use crate::caller::{MAX_NAME_BYTES, Owner};
use crate::scope::Scope;

/// A parameter of a query string.
#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Query {
    Tenant,
    Profile,
    User,
    Thread,
    Server,
    Tool,
    Outcome,
    Search,
    After,
    Offset,
    Limit,
    Workspaces,
}

pub struct ApiRequest {
    pub method: Method,
    /// The path and the query as they were given, after the API's prefix.
    pub target: String,
    /// The values in the path, decoded, by their names.
    pub segments: HashMap<String, String>,
    pub query: HashMap<Query, String>,
    pub body: Bytes,
}

impl ApiRequest {
    /// What stands in the path for `{name}`.
    pub fn segment(&self, name: &str) -> &str {
        self.segments.get(name).map_or("", String::as_str)
    }

    pub fn query(&self, parameter: Query) -> Option<&str> {
        self.query.get(&parameter).map(String::as_str)
    }

    pub fn count(&self, parameter: Query) -> Result<Option<usize>, Error> {
        let count = self.query(parameter).map(str::parse).transpose();
        count.map_err(|_| bad_request(format!("{parameter}: expected a whole number")))
    }

    pub fn flag(&self, parameter: Query) -> Result<bool, Error> {
        let flag = self.query(parameter).map_or(Ok(false), str::parse);
        flag.map_err(|_| bad_request(format!("{parameter}: expected true or false")))
    }

    /// Whether something passes the query's exact filters, given its own value for each.
    pub fn selects(&self, values: &[(Query, &str)]) -> bool {
        (values.iter()).all(|(parameter, own)| self.query(*parameter).is_none_or(|it| it == *own))
    }

    /// The body as a JSON object. No body counts as an empty object.
    pub fn object(&self) -> Result<Map<String, Value>, Error> {
        if self.body.is_empty() {
            return Ok(Map::new());
        }
        match serde_json::from_slice(&self.body) {
            Ok(Value::Object(object)) => Ok(object),
            Ok(_) => Err(bad_request("the body must be a JSON object")),
            Err(error) => Err(bad_request(format!("the body is not valid JSON: {error}"))),
        }
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_value(self.object()?.into()).map_err(bad_request)
    }
}

/// A misspelt, repeated or empty parameter is an error, because ignoring it would act on others than
/// the operator meant. A route that takes none has nothing to get wrong.
pub fn read_query(query: &str, known: &[Query]) -> Result<HashMap<Query, String>, Error> {
    let mut values = HashMap::new();
    for (key, value) in url::form_urlencoded::parse(query.as_bytes()).filter(|_| !known.is_empty())
    {
        let is_expected = |it: &Query| known.contains(it) && !values.contains_key(it);
        let Some(parameter) = key.parse().ok().filter(is_expected) else {
            let known = Vec::from_iter(known.iter().map(Query::to_string)).join(", ");
            return Err(bad_request(format!(
                "{key}: expected each of {known} at most once"
            )));
        };
        if value.is_empty() {
            return Err(bad_request(format!("{key}: empty")));
        }
        values.insert(parameter, value.into_owned());
    }
    Ok(values)
}

pub fn scope_name(field: &str, given: Option<&str>) -> Result<Arc<str>, Error> {
    match given {
        None => Ok(Scope::default_name()),
        Some(name) if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(name.into()),
        Some(_) => Err(bad_request(format!(
            "{field}: expected a string of 1 to {MAX_NAME_BYTES} bytes"
        ))),
    }
}

pub fn tenant_name(given: Option<&str>) -> Result<Option<Arc<str>>, Error> {
    given
        .map(|tenant| scope_name("tenant", Some(tenant)))
        .transpose()
}

/// A user who can have secrets and sign-ins.
pub fn named_user(tenant: Option<&str>, user: &str) -> Result<Owner, Error> {
    let owner = Owner {
        tenant: tenant_name(tenant)?,
        user: scope_name("user", Some(user))?,
    };
    if !owner.is_named() {
        return Err(bad_request(
            "user: `default` stands for the callers with no name, who have no secrets or sign-ins",
        ));
    }
    Ok(owner)
}
