//! Keeps secrets out of logs, errors and replies.

use std::fmt;

use super::template::Template;

const MASK: &str = "***";

/// A string that is masked in `Debug` output.
#[derive(Clone, PartialEq, Eq, Hash)]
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

/// Holds the secrets of one server entry, and masks them wherever text from that server is shown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Redactor(Vec<Secret>);

impl Extend<Redactor> for Redactor {
    fn extend<I: IntoIterator<Item = Self>>(&mut self, others: I) {
        self.0.extend(others.into_iter().flat_map(|other| other.0));
    }
}

impl Redactor {
    /// Masking shorter values, such as `1` or `true`, would garble text and protect nothing.
    const MIN_LENGTH: usize = 6;

    /// Records each line of a secret, without a leading scheme such as `Bearer`.
    pub fn add(&mut self, secret: &str) {
        let token = match secret.split_once(' ') {
            Some((scheme, token)) if is_auth_scheme(scheme) => token,
            _ => secret,
        };
        for line in token.lines().map(str::trim) {
            let is_variable = line.starts_with("${") && line.ends_with('}');
            if line.len() >= Self::MIN_LENGTH && !is_variable {
                // A server often prints its settings as JSON, with or without escapes beyond ASCII.
                let in_json = escape_for_json(line);
                let mut forms = vec![line.into(), escape_beyond_ascii(&in_json), in_json];
                forms.dedup();
                self.0.extend(forms.into_iter().map(Secret));
            }
        }
    }

    /// Records a value, unless it has variables. The text around those is only their frame.
    pub(in crate::config) fn add_template(&mut self, template: &Template) {
        self.add(template.as_text().unwrap_or_default());
    }

    /// Replaces every recorded secret in `text` with a mask.
    pub fn redact(&self, text: &str) -> String {
        let mut present: Vec<&str> = self
            .0
            .iter()
            .map(Secret::expose)
            .filter(|secret| text.contains(secret))
            .collect();
        // Mask the longest first. Otherwise a secret that contains a shorter one would stay partly
        // visible.
        present.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let mut redacted = text.to_owned();
        for secret in present {
            redacted = redacted.replace(secret, MASK);
        }
        redacted
    }

    /// Like `redact`, for JSON text, in which a secret's quotes and backslashes are escaped.
    pub fn redact_json(&self, text: &str) -> String {
        let escape = |secret: &Secret| Secret(escape_for_json(secret.expose()));
        Self(self.0.iter().map(escape).collect()).redact(text)
    }

    /// Records a URL's query values and its password, or its user name if it has no password. Each
    /// is recorded both as written and percent-decoded.
    pub(in crate::config) fn add_url(&mut self, url: &url::Url) {
        let query = url.query().unwrap_or_default();
        let query_values = query
            .split('&')
            .map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let credential = url.password().unwrap_or(url.username());
        for secret in query_values.chain([credential]) {
            self.add(secret);
            self.add(&percent_encoding::percent_decode_str(secret).decode_utf8_lossy());
        }
    }

    /// Records the secrets among a command's arguments: those in URLs, and whatever follows a word
    /// such as `key` in `--api-key X`, `-e API_KEY=X`, `Password=X;` or `{"apiKey": "X"}`.
    pub(in crate::config) fn add_arguments<'a>(
        &mut self,
        arguments: impl IntoIterator<Item = &'a str>,
    ) {
        let arguments: Vec<&str> = arguments.into_iter().collect();
        let mut previous = "";
        for &argument in &arguments {
            if let Some(secret) = whole_secret(previous, argument) {
                self.add(secret);
            }
            previous = argument;
        }

        let is_separator = |letter: char| letter.is_whitespace() || ";,\"'{}".contains(letter);
        let words = arguments
            .iter()
            .flat_map(|argument| argument.split(is_separator))
            .filter(|word| !matches!(*word, "" | ":" | "="));
        // Whether the previous word named a secret without giving its value.
        let mut expects_secret = false;
        for word in words {
            if let Some(url) = embedded_url(word) {
                self.add_url(&url);
            }
            if expects_secret && !word.starts_with('-') && !is_auth_scheme(word) {
                self.add(word);
                expects_secret = false;
            } else if let Some(value) = assigned_secret(word) {
                self.add(value);
                expects_secret = value.is_empty();
            } else {
                let is_secret_name = names_a_secret(word) && !word.contains(['/', '.', '@']);
                expects_secret = is_secret_name || word == "Basic";
            }
        }
    }

    /// Formats a URL with its credentials, every recorded secret, and the query values that aren't
    /// `is_public` masked.
    pub fn redact_url(&self, url: &url::Url, is_public: impl Fn(&str) -> bool) -> String {
        let user = if url.username().is_empty() && url.password().is_none() {
            ""
        } else {
            "***@"
        };
        // A parameter with no `=` may be a key, and not a key's name.
        let mask = |pair: &str| match pair.split_once('=') {
            Some((_, value)) if is_public(value) => pair.into(),
            Some((name, value)) if value.contains(|it| it != '=') => format!("{name}={MASK}"),
            _ => MASK.into(),
        };
        let pairs = url.query().unwrap_or_default().split('&');
        let keys = Vec::from_iter(pairs.filter(|pair| !pair.is_empty()).map(mask));
        let query = if keys.is_empty() {
            String::new()
        } else {
            format!("?{}", keys.join("&"))
        };
        let location = &url[url::Position::BeforeHost..url::Position::AfterPath];
        // The URL may be edited and sent back, so it is decoded only if that uncovers a secret.
        let decoded = percent_encoding::percent_decode_str(location).decode_utf8_lossy();
        let location = if self.redact(&decoded) == decoded {
            location
        } else {
            &decoded
        };
        self.redact(&format!("{}://{user}{location}{query}", url.scheme()))
    }
}

fn escape_for_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

fn escape_beyond_ascii(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}

/// Whether the name of a flag, variable or header suggests that its value is a secret.
pub fn names_a_secret(name: &str) -> bool {
    const HINTS: [&str; 9] = [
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
    HINTS.iter().any(|hint| name.contains(hint))
}

fn is_auth_scheme(word: &str) -> bool {
    ["basic", "bearer", "token"]
        .iter()
        .any(|scheme| word.eq_ignore_ascii_case(scheme))
}

/// The URL in a word such as `https://host` or `--url=https://host`.
fn embedded_url(word: &str) -> Option<url::Url> {
    let (before, _) = word.split_once("://")?;
    let start = before.rfind('=').map_or(0, |at| at + 1);
    url::Url::parse(&word[start..]).ok()
}

/// The text after the first `=` or `:` that follows a secret's name, as in `--env=API_KEY=X`. The
/// search stops at a `/`, because a path or a URL is not a name.
fn assigned_secret(word: &str) -> Option<&str> {
    for (at, _) in word.match_indices(['=', ':']) {
        let name = &word[..at];
        if name.contains('/') {
            return None;
        }
        if names_a_secret(name) {
            return Some(&word[at + 1..]);
        }
    }
    None
}

/// Finds a secret that may contain spaces or punctuation, which splitting into words would break
/// up: a flag's value, a header's value, or the password of a URL.
fn whole_secret<'a>(previous: &str, argument: &'a str) -> Option<&'a str> {
    let is_name = |name: &str| {
        name.chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
    };
    let is_secret_name = |name: &str| names_a_secret(name) && is_name(name);
    if previous.starts_with('-') && is_secret_name(previous) && !argument.starts_with('-') {
        return Some(argument);
    }
    match argument.split_once([':', '=']) {
        Some((name, value)) if is_secret_name(name) => Some(value.trim()),
        // A container's variables are as secret as those in `env`.
        Some((name, value)) if matches!(previous, "-e" | "--env") && is_name(name) => Some(value),
        _ => url_password(argument),
    }
}

/// The password in `scheme://user:password@host`, even if it is not percent-encoded.
fn url_password(argument: &str) -> Option<&str> {
    let (_, after_scheme) = argument.split_once("://")?;
    let (credentials, _) = after_scheme.rsplit_once('@')?;
    let (user, password) = credentials.split_once(':')?;
    // In `https://host:8080/a@b`, the text after the colon is a port and a path.
    let is_port = password
        .split_once('/')
        .is_some_and(|(port, _)| port.parse::<u16>().is_ok());
    (!user.contains('/') && !is_port).then_some(password)
}
