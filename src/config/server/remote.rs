//! The keys of a remote server.

use http::{HeaderMap, HeaderName};
use serde::Serialize;
use sha2::{Digest, Sha256};
use url::Url;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Setting};
use crate::config::read::secret::Redactor;
use crate::config::read::template::Template;
use crate::config::read::values::{Headers, parse_url, setting};
use crate::config::{ClientTls, OAuth};
use crate::platform;

/// The keys that apply only to an entry with a `url`.
pub const REMOTE_KEYS: [&str; 3] = ["headers", "oauth", "tls"];

const MAX_URLS: usize = 64;

/// A server that is reached over HTTP.
#[derive(Clone, PartialEq)]
pub struct Remote {
    /// At least one. Each is a way to the same server.
    pub addresses: Vec<Address>,
    /// The headers that are the same for every caller.
    pub headers: HeaderMap,
    pub header_templates: Vec<(HeaderName, Template)>,
    /// `None` tries Streamable HTTP, then HTTP+SSE.
    pub kind: Option<RemoteKind>,
    pub oauth: Option<OAuth>,
    pub tls: Option<ClientTls>,
}

/// The transport of a remote server: Streamable HTTP or HTTP+SSE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RemoteKind {
    Http,
    Sse,
}

/// The value of `url`, or one of `urls`.
#[derive(Clone, PartialEq)]
pub struct Address {
    /// A caller's variables are in it as they are written. They are never in its origin.
    pub url: Url,
    /// Set if the URL has such variables.
    pub template: Option<Template>,
}

impl Address {
    /// The URL without its secrets. It may be edited and sent back, so its variables stay variables.
    pub(in crate::config) fn shown(&self, secrets: &Redactor) -> String {
        // Plain words stand in for them meanwhile, since a URL encodes braces.
        let mut variables = Vec::new();
        let stand_in = |variable: &_| {
            let word = hex::encode(platform::random::<16>());
            variables.push((word.clone(), ToString::to_string(variable)));
            word
        };
        let written = self.template.as_ref().map(|it| it.with_variables(stand_in));
        let url = written.and_then(|text| Url::parse(&text).ok());
        let is_variable = |value: &str| variables.iter().any(|(word, _)| word == value);
        let shown = secrets.redact_url(url.as_ref().unwrap_or(&self.url), is_variable);
        (variables.iter()).fold(shown, |shown, (word, variable)| {
            shown.replace(word, variable)
        })
    }
}

setting!(Address, {"type": "string"}, |node, context| {
    let template = Template::read(node, context)?.without_workspace()?.trimmed();
    let after_scheme = template.fixed_start().split_once("://").map(|(_, rest)| rest.trim_start_matches(['/', '\\']));
    let has_fixed_host = after_scheme.is_some_and(|rest| rest.contains(['/', '?']));
    if template.needs_caller() && !has_fixed_host {
        return Err("a caller's variable may be only in the path or the query".into());
    }
    Ok(Address {
        url: parse_url(&template.to_string(), context)?,
        template: template.needs_caller().then_some(template),
    })
});

impl Remote {
    /// Returns `None` if the entry has no usable `url` or `urls`.
    pub(in crate::config) fn read(keys: &mut Keys, kind: Option<RemoteKind>) -> Option<Self> {
        let addresses = read_addresses(keys);
        let headers: Headers = keys
            .get("headers", "Headers sent with each request to it.")
            .unwrap_or_default();
        let oauth = keys
            .get("oauth", "True, or how to get OAuth tokens for it.")
            .flatten();
        let tls = keys.get(
            "tls",
            "Its authority, and the certificate that the proxy shows it.",
        );
        Some(Self {
            addresses: addresses?,
            headers: headers.fixed,
            header_templates: headers.templates,
            kind,
            oauth,
            tls,
        })
    }

    /// The URL that names the server, as to an OAuth provider.
    pub fn url(&self) -> &Url {
        &self.addresses[0].url
    }

    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        self.addresses.iter().map(|address| &address.url)
    }

    pub(in crate::config) fn templates(&self) -> impl Iterator<Item = &Template> {
        let headers = self.header_templates.iter().map(|(_, template)| template);
        headers.chain(self.addresses.iter().flat_map(|it| &it.template))
    }

    /// Two entries have equal digests exactly when the OAuth tokens of one are valid for the other.
    pub fn oauth_digest(&self) -> Option<String> {
        let settings = format!("{} {}", self.url(), self.oauth.as_ref()?.fingerprint());
        Some(hex::encode(Sha256::digest(settings)))
    }

    pub fn header_names(&self) -> impl Iterator<Item = &HeaderName> {
        self.headers
            .keys()
            .chain(self.header_templates.iter().map(|(name, _)| name))
    }
}

fn read_addresses(keys: &mut Keys) -> Option<Vec<Address>> {
    let one = keys.get::<Address>("url", "The address of a remote server.");
    let several =
        keys.get::<Vec<Address>>("urls", "In place of `url`: the addresses of its replicas.");
    let problem = match (one, several) {
        (one, None) => return Some(vec![one?]),
        (None, Some(several)) if (1..=MAX_URLS).contains(&several.len()) => return Some(several),
        (None, Some(_)) => format!("`urls` takes 1 to {MAX_URLS} URLs"),
        (Some(_), Some(_)) => "give `url` or `urls`, not both".into(),
    };
    keys.error("urls", problem);
    None
}
