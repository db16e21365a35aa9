//! Keeps secrets out of logs, errors and replies.

use std::fmt;

const MASK: &str = "***";

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

/// The secrets of one server entry, masked wherever that server's own words are shown.
#[derive(Clone, Debug, Default)]
pub struct Redactor(Vec<Secret>);

impl Redactor {
    /// Masking shorter values, such as `1` or `true`, would garble text and protect nothing.
    const MIN_LENGTH: usize = 6;

    pub fn add(&mut self, secret: &str) {
        let token = ["Bearer ", "Basic ", "token "].iter().find_map(|scheme| secret.strip_prefix(scheme));
        let lines = token.unwrap_or(secret).lines().map(str::trim);
        self.0.extend(lines.filter(|line| line.len() >= Self::MIN_LENGTH).map(Secret::new));
    }

    pub fn redact(&self, text: &str) -> String {
        let mut present: Vec<&str> = self.0.iter().map(Secret::expose).filter(|secret| text.contains(secret)).collect();
        // Longest first, or masking one secret could leave the rest of another that contains it.
        present.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        present.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
    }

    /// Learns the secrets among a command's arguments: values of flags such as `--api-key`, and passwords in URLs.
    pub(super) fn add_arguments<'a>(&mut self, arguments: impl IntoIterator<Item = &'a str>) {
        let names_a_secret = |name: &str| {
            let name = name.to_lowercase();
            ["auth", "credential", "key", "pass", "secret", "token"].iter().any(|word| name.contains(word))
        };
        let mut after_flag = false;
        for argument in arguments {
            if std::mem::take(&mut after_flag) && !argument.starts_with('-') {
                self.add(argument);
            } else if let Some(url) = argument.find("://").and_then(|_| url::Url::parse(argument).ok()) {
                url.password().into_iter().for_each(|password| self.add(password));
                url.query_pairs().for_each(|(_, value)| self.add(&value));
            } else if let Some((name, value)) = argument.split_once(['=', ':']) {
                if names_a_secret(name) {
                    self.add(value.trim());
                }
            } else {
                after_flag = argument.starts_with('-') && names_a_secret(argument);
            }
        }
    }

    /// A URL without its credentials, the values of its query, or any other secret.
    pub fn redact_url(&self, url: &url::Url) -> String {
        let user = if url.username().is_empty() && url.password().is_none() { "" } else { "***@" };
        let keys: Vec<String> = url.query_pairs().map(|(key, _)| format!("{key}={MASK}")).collect();
        let query = if keys.is_empty() { String::new() } else { format!("?{}", keys.join("&")) };
        let place = &url[url::Position::BeforeHost..url::Position::AfterPath];
        let place = percent_encoding::percent_decode_str(place).decode_utf8_lossy();
        self.redact(&format!("{}://{user}{place}{query}", url.scheme()))
    }
}
