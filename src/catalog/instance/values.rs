//! Finds the instance that a caller's values and workspace make of an entry.

use std::io;
use std::sync::Arc;

use http::{HeaderMap, HeaderName};

use super::launch::{Surroundings, digest};
use super::{Instance, InstanceKey};
use crate::auth::Tokens;
use crate::backend::{Access, Connector};
use crate::caller::CallerId;
use crate::config::{self, CallerValues, CallerVariable, Endpoint, Secret, UnfitValue};
use crate::scope::Scope;
use crate::services::Services;
use crate::wire::{Failure, FailureCode, headers};

/// What one request gives a template.
#[derive(Default)]
pub struct Values {
    /// In the order of the entry's variables. A JWT that is exchanged for the tokens comes last.
    values: Vec<Secret>,
    tokens: Option<Arc<Tokens>>,
}

impl Values {
    /// `headers` are those of the caller's request.
    pub async fn gather(
        connector: &Connector,
        services: &Services,
        caller: &CallerId,
        headers: &HeaderMap,
    ) -> Result<Self, Failure> {
        let variables = &connector.connection.caller_variables;
        let mut values = Vec::with_capacity(variables.len());
        for variable in variables {
            let value = match variable {
                CallerVariable::Tenant => caller.tenant.as_deref().map(Secret::new),
                CallerVariable::User => Some(Secret::new(&*caller.user)),
                CallerVariable::Thread => Some(Secret::new(&*caller.thread)),
                CallerVariable::Header(name) => header_value(headers, name)?,
                CallerVariable::Secret(name) => {
                    Box::pin(stored_secret(services, caller, name)).await?
                }
                CallerVariable::File(path) => {
                    let values = &values;
                    let path = CallerValues { variables, values }.fill_path(path);
                    Box::pin(file_content(path.map_err(denied)?)).await?
                }
            };
            let value = value.filter(|value| !value.expose().is_empty());
            values.push(value.ok_or_else(|| missing(variable, caller))?);
        }
        let mut tokens = None;
        if let Some(shared) = &connector.tokens
            && shared.settings().per_user
        {
            let own = Box::pin(services.user_tokens.for_caller(shared, caller, headers)).await?;
            values.extend(own.exchanged_jwt().map(Secret::new));
            tokens = Some(own);
        }
        Ok(Self { values, tokens })
    }
}

impl Instance {
    /// The instance of this base instance's entry for a scope with these values.
    pub(in crate::catalog) fn for_scope(
        self: &Arc<Self>,
        surroundings: &Surroundings,
        scope: &Scope,
        Values { values, tokens }: Values,
    ) -> Result<Arc<Self>, Failure> {
        let connection = self.connection();
        if !connection.is_template && connection.workspaces().is_none() {
            return Ok(self.clone());
        }
        let key = InstanceKey {
            entry: self.upstream.id.into(),
            window: None,
            owner: Some(scope.owner()),
            thread: connection.workspaces().and_then(|_| scope.named_thread()),
            values,
        };
        let instance = self
            .find_or_make(surroundings, scope, key)
            .map_err(denied)?;
        if let Some(tokens) = tokens {
            instance.use_tokens(tokens);
        }
        Ok(instance)
    }

    fn find_or_make(
        self: &Arc<Self>,
        surroundings: &Surroundings,
        scope: &Scope,
        key: InstanceKey,
    ) -> Result<Arc<Self>, UnfitValue> {
        let (upstream, connection) = (&self.upstream, self.connection());
        let instances = &upstream.context.instances;
        if let Some(instance) = instances.get(&key) {
            return Ok(instance);
        }
        let owner = &scope.owner();
        let stand_in = match (connection.is_template, &key.thread) {
            (false, None) if *owner == self.scope.owner() => return Ok(self.clone()),
            (false, _) => Some(self.clone()),
            (true, None) => None,
            // Only its owner's values can start a template, so each has an empty workspace.
            (true, Some(_)) => {
                let key = InstanceKey {
                    thread: None,
                    ..key.clone()
                };
                Some(self.find_or_make(surroundings, scope, key)?)
            }
        };

        let values = CallerValues {
            variables: &connection.caller_variables,
            values: &key.values,
        };
        let (endpoint, headers) = values.fill_endpoint(&connection.endpoint)?;
        let access = connection.is_template.then(|| Access {
            headers,
            tokens: None,
            secrets: values.redactor(),
        });
        // Headers go with each request, so a user's session can outlast her token. Callers with no
        // name have only their values to tell them apart.
        let opened_with = match &endpoint {
            Endpoint::Remote(remote) if owner.is_named() => {
                Vec::from_iter(remote.urls().map(|url| url.as_str()))
            }
            _ => key.values.iter().map(Secret::expose).collect(),
        };
        let entry = key.entry.to_le_bytes();
        let parts = opened_with.iter().map(|it| it.as_bytes());
        let launch = surroundings.launch(&endpoint, owner, key.thread.as_deref());
        let instance = Self {
            launch_id: digest(parts.chain([&entry[..]])),
            access: access.map(Arc::new).into(),
            stand_in,
            scope: scope.without_callers(),
            ..Self::new(key.clone(), upstream.clone(), Some(launch))
        };
        Ok(instances.insert(Arc::new(instance), |_| true))
    }

    /// A user's tokens are made anew whenever they are read from the store again.
    fn use_tokens(&self, tokens: Arc<Tokens>) {
        if let Some(access) = &*self.access.load()
            && !access.tokens.iter().any(|own| Arc::ptr_eq(own, &tokens))
        {
            self.access.store(Some(Arc::new(Access {
                tokens: Some(tokens),
                ..Access::clone(access)
            })));
        }
    }
}

fn denied(cause: impl ToString) -> Failure {
    Failure::denied(cause.to_string())
}

fn missing(variable: &CallerVariable, caller: &CallerId) -> Failure {
    let cause = match variable {
        CallerVariable::Header(name) => format!("the request needs the header {name}"),
        CallerVariable::Secret(name) if caller.owner().is_named() => {
            format!("this user has no secret {name:?}")
        }
        CallerVariable::Secret(name) => {
            format!("it needs the secret {name:?}, and only a named user has secrets")
        }
        _ => format!("{variable} has no value for this caller"),
    };
    Failure::not_sent(FailureCode::AuthRequired, cause)
}

fn header_value(all: &HeaderMap, name: &HeaderName) -> Result<Option<Secret>, Failure> {
    let unfit = || denied(format!("the header {name} must be given once, as text"));
    let value = headers::single(all, name).map_err(|_| unfit())?;
    let text = value.map(|value| str::from_utf8(value.as_bytes()));
    Ok(text.transpose().map_err(|_| unfit())?.map(Secret::new))
}

async fn stored_secret(
    services: &Services,
    caller: &CallerId,
    name: &str,
) -> Result<Option<Secret>, Failure> {
    let owner = caller.owner();
    if !owner.is_named() {
        return Ok(None);
    }
    let secret = services.user_secrets.get(&owner, name).await;
    secret.map_err(|_| {
        Failure::unavailable("it needs a stored secret, and the state store is unavailable")
    })
}

/// The file is read for each request, so that a change to it counts at once.
async fn file_content(path: std::path::PathBuf) -> Result<Option<Secret>, Failure> {
    let reading = tokio::task::spawn_blocking(move || match path.is_file() {
        true => config::read_callers_file(&path).map(Some),
        false => Ok(None),
    });
    let read = reading
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    read.map_err(|error| Failure::unavailable(format!("can't read this caller's file: {error}")))
}
