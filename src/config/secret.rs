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
        let token = secret
            .split_once(' ')
            .filter(|(word, _)| is_scheme(word))
            .map(|(_, token)| token);
        let lines = token.unwrap_or(secret).lines().map(str::trim);
        self.0.extend(
            lines
                .filter(|line| line.len() >= Self::MIN_LENGTH)
                .map(Secret::new),
        );
    }

    pub fn redact(&self, text: &str) -> String {
        let mut present: Vec<&str> = self
            .0
            .iter()
            .map(Secret::expose)
            .filter(|secret| text.contains(secret))
            .collect();
        // Longest first, or masking one secret could leave the rest of another that contains it.
        present.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        present
            .into_iter()
            .fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
    }

    /// Learns a URL's password, or a user that stands alone, and its query's values, both as spelt and decoded.
    pub(super) fn add_url(&mut self, url: &url::Url) {
        let spelt = url
            .query()
            .into_iter()
            .flat_map(|query| query.split('&'))
            .filter_map(|pair| Some(pair.split_once('=')?.1));
        for secret in spelt.chain([url.password().unwrap_or(url.username())]) {
            self.add(secret);
            self.add(&percent_encoding::percent_decode_str(secret).decode_utf8_lossy());
        }
    }

    /// Learns the secrets among a command's arguments: those in URLs, and whatever follows a word such as `key` in
    /// `--api-key X`, `-e API_KEY=X`, `Password=X;` or `{"apiKey": "X"}`.
    pub(super) fn add_arguments<'a>(&mut self, arguments: impl IntoIterator<Item = &'a str>) {
        let arguments: Vec<&str> = arguments.into_iter().collect();
        for (before, argument) in std::iter::once(&"").chain(&arguments).zip(&arguments) {
            self.add(whole_secret(before, argument).unwrap_or_default());
        }
        let mut is_announced = false;
        let words = arguments.iter().flat_map(|it| {
            it.split(|letter: char| letter.is_whitespace() || ";,\"'{}".contains(letter))
        });
        for word in words.filter(|word| !matches!(*word, "" | ":" | "=")) {
            if let Some((before, _)) = word.split_once("://") {
                let start = before.rfind('=').map_or(0, |at| at + 1);
                url::Url::parse(&word[start..])
                    .iter()
                    .for_each(|url| self.add_url(url));
            }
            if is_announced && !word.starts_with('-') && !is_scheme(word) {
                self.add(word);
                is_announced = false;
                continue;
            }
            // Each name in `--env=API_KEY=X`, with all that follows it.
            let pairs = word
                .match_indices(['=', ':'])
                .map(|(at, _)| (&word[..at], &word[at + 1..]));
            let value = pairs
                .take_while(|(name, _)| !name.contains('/'))
                .find(|(name, _)| names_a_secret(name))
                .map(|(_, value)| value);
            self.add(value.unwrap_or_default());
            is_announced = value.map_or(
                names_a_secret(word) && !word.contains(['/', '.', '@']),
                str::is_empty,
            ) || word == "Basic";
        }
    }

    /// A URL without its credentials, the values of its query, or any other secret.
    pub fn redact_url(&self, url: &url::Url) -> String {
        let user = if url.username().is_empty() && url.password().is_none() {
            ""
        } else {
            "***@"
        };
        let keys: Vec<String> = url
            .query_pairs()
            .map(|(key, _)| format!("{key}={MASK}"))
            .collect();
        let query = if keys.is_empty() {
            String::new()
        } else {
            format!("?{}", keys.join("&"))
        };
        let place = &url[url::Position::BeforeHost..url::Position::AfterPath];
        let place = percent_encoding::percent_decode_str(place).decode_utf8_lossy();
        self.redact(&format!("{}://{user}{place}{query}", url.scheme()))
    }
}

fn names_a_secret(name: &str) -> bool {
    const SIGNS: [&str; 9] = [
        "auth",
        "bearer",
        "cookie",
        "credential",
        "key",
        "pass",
        "pwd",
        "secret",
        "token",
    ];
    let name = name.to_lowercase();
    SIGNS.iter().any(|sign| name.contains(sign))
}

fn is_scheme(word: &str) -> bool {
    ["basic", "bearer", "token"]
        .iter()
        .any(|scheme| word.eq_ignore_ascii_case(scheme))
}

/// A secret that may have spaces or punctuation in it: a flag's value, a header's, or the password of a URL.
fn whole_secret<'a>(before: &str, argument: &'a str) -> Option<&'a str> {
    let is_secret_name = |name: &str| {
        names_a_secret(name)
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
    };
    if before.starts_with('-') && is_secret_name(before) && !argument.starts_with('-') {
        return Some(argument);
    }
    let named = argument
        .split_once([':', '='])
        .filter(|(name, _)| is_secret_name(name))
        .map(|(_, value)| value.trim());
    named.or_else(|| {
        let (user, password) = argument
            .split_once("://")?
            .1
            .rsplit_once('@')?
            .0
            .split_once(':')?;
        let is_port = password
            .split_once('/')
            .is_some_and(|(port, _)| port.parse::<u16>().is_ok());
        (!user.contains('/') && !is_port).then_some(password)
    })
}
