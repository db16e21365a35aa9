//! A person's sign-in to a server. rmcp does the discovery, the registration, PKCE and the issuer checks.

use std::sync::Arc;

use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use rmcp::transport::auth::{AuthorizationRequest, AuthorizationSession, WWWAuthenticateParams};
use url::Url;

use super::Tokens;
use super::tokens::{Issuer, LIMITS, Record};
use crate::config::Grant;
use crate::store::RecordKind;
use crate::wire::{Era, Framing, Json, Message, Method, Object, Request, Revision, era, headers};

/// A sign-in that waits for the browser to come back.
pub struct SignIn {
    tokens: Arc<Tokens>,
    session: AuthorizationSession,
    issuer: Issuer,
    scope: Option<String>,
    /// Where the person has to go.
    pub url: Url,
}

impl Tokens {
    pub fn needs_a_browser(&self) -> bool {
        self.oauth.grant == Grant::AuthorizationCode
    }

    pub fn redirect_port(&self) -> u16 {
        self.oauth.redirect_port.unwrap_or(0)
    }

    /// What the server says to a request with no token.
    async fn challenge(&self) -> Option<String> {
        let mut params = Object::default();
        era::adapt_request(&mut params, Era::Modern, &Json::EMPTY_OBJECT, None);
        let probe = Message::Request(Request {
            id: Json::of(&0),
            method: Method::Discover,
            params,
        });
        let mut all = self.remote.headers.clone();
        let standard = [
            (CONTENT_TYPE, headers::JSON),
            (ACCEPT, headers::ACCEPT_BOTH),
            (headers::PROTOCOL_VERSION, Revision::MODERN.as_str()),
            (headers::METHOD, Method::Discover.as_ref()),
        ];
        all.extend(standard.map(|(name, value)| (name, headers::encode(value))));
        let answer = self
            .http_client
            .fetch(
                &self.remote.url,
                all,
                Some(probe.encode(Framing::Bare)),
                LIMITS,
            )
            .await
            .ok()?;
        Some(answer.headers.get(WWW_AUTHENTICATE)?.to_str().ok()?.into())
    }
}

impl SignIn {
    pub async fn begin(tokens: Arc<Tokens>, redirect: &str) -> Result<Self, String> {
        if let Some(error) = tokens.store.error() {
            return Err(format!("the tokens could not be kept: {error}"));
        }
        let (oauth, record) = (&tokens.oauth, tokens.load().await);
        let challenge = tokens.challenge().await.or(record.challenge.clone());
        let mut manager = tokens.manager().await?;
        let found = manager
            .resolve_metadata_from_challenge(challenge.as_deref())
            .await
            .map_err(|it| it.to_string())?;
        let mut metadata = found.metadata;
        if let Some(url) = &oauth.token_url {
            metadata.token_endpoint = url.to_string();
        }
        manager.set_metadata(metadata.clone());

        let words = |text: &Option<String>| {
            text.iter()
                .flat_map(|it| it.split_whitespace())
                .map(String::from)
                .collect()
        };
        let mut scopes: Vec<String> = words(&oauth.scope);
        if scopes.is_empty() {
            scopes = manager.select_initial_scopes(&[]).await;
        }
        // A server that asked for more since the last sign-in gets that, and keeps what it had.
        let asked = record
            .challenge
            .as_ref()
            .map(|it| WWWAuthenticateParams::parse(it, &tokens.remote.url));
        if let Some(asked) = asked.filter(WWWAuthenticateParams::is_insufficient_scope) {
            scopes.extend([words(&record.scope), words(&asked.scope)].concat::<String>());
            scopes.sort();
            scopes.dedup();
        }

        let takes_documents = metadata
            .additional_fields
            .get("client_id_metadata_document_supported")
            == Some(&true.into());
        let document = oauth
            .client_metadata_url
            .as_ref()
            .filter(|_| takes_documents)
            .map(Url::to_string);
        let (client_id, registered_secret) = match oauth.client_id.clone().or(document) {
            Some(id) => (id, None),
            None => {
                let scopes: Vec<&str> = scopes.iter().map(String::as_str).collect();
                let client = manager
                    .register_client(env!("CARGO_PKG_NAME"), redirect, &scopes)
                    .await;
                let client = client.map_err(|error| {
                    format!("{error}; set `oauth.clientId` to a client of your own")
                })?;
                (client.client_id, client.client_secret)
            }
        };
        let scope = Some(scopes.join(" ")).filter(|scope| !scope.is_empty());
        let request = AuthorizationRequest::new(redirect)
            .with_initial_scope_selection()
            .with_scopes(scopes);
        let mut request = request.with_preregistered_client(&client_id);
        if let Some(secret) = registered_secret
            .as_deref()
            .or(oauth.client_secret.as_ref().map(|it| it.expose()))
        {
            request = request.with_client_secret(secret);
        }
        let session = AuthorizationSession::new(manager, request)
            .await
            .map_err(|(_, error)| error.to_string())?;

        let url = Url::parse(session.get_authorization_url())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("the authorization endpoint is not a web address")?;
        if let Some(audience) = &oauth.audience {
            url.query_pairs_mut().append_pair("audience", audience);
        }
        let resource = url
            .query_pairs()
            .find(|(key, _)| key == "resource")
            .map(|(_, value)| value.into_owned());
        let mut issuer = Issuer::new(&metadata, resource.unwrap_or_default(), Some(client_id));
        issuer.registered_secret = registered_secret;
        if oauth.token_url.is_some() {
            issuer.token_url.clear();
        }
        Ok(Self {
            tokens,
            session,
            issuer,
            scope,
            url,
        })
    }

    pub async fn finish(self, callback: &Url) -> Result<(), String> {
        if let Some((_, error)) = callback.query_pairs().find(|(key, _)| key == "error") {
            return Err(format!("the sign-in was refused: {error}"));
        }
        let answer = self
            .session
            .handle_callback_url(callback.as_str())
            .await
            .map_err(|error| error.to_string())?;
        let tokens = &self.tokens;
        let _across_processes = tokens.store.lock(&tokens.server).await;
        let Record { terms, serial, .. } = tokens.load().await;
        let mut record = Record {
            terms,
            serial,
            scope: self.scope,
            issuer: Some(self.issuer),
            ..Record::default()
        };
        record
            .accept(&serde_json::to_value(answer).unwrap_or_default())
            .ok_or("the answer has no access token")?;
        tokens
            .store
            .put(RecordKind::Tokens, &tokens.server, &record)
            .await
            .map_err(|error| error.to_string())
    }
}
