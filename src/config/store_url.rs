//! The URL of a PostgreSQL store. Its parameters mean what they do to `psql`.

use std::error::Error;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use tokio_postgres::config::SslMode;

use super::InvalidValue;
use super::node::Node;
use super::reader::{Context, Setting};
use super::values::setting;

#[derive(Clone, PartialEq)]
pub struct StoreUrl {
    pub connection: tokio_postgres::Config,
    pub check: CertificateCheck,
    /// A PEM file with the only authorities to trust. Without one, the system's are trusted.
    pub authorities: Option<PathBuf>,
    /// The PEM files of the proxy's own certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// What the database's certificate is checked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CertificateCheck {
    Nothing,
    Issuer,
    IssuerAndName,
}

setting!(StoreUrl, {"type": "string", "examples": ["postgres://mcp@db.example.com/mcp?sslmode=verify-full"]}, |node, context| {
    StoreUrl::parse(&String::read(node, context)?)
});

/// The parameters that the driver leaves to its user.
#[derive(Default)]
struct TlsParameters {
    mode: Option<String>,
    root_cert: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl StoreUrl {
    /// No error quotes the URL, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, InvalidValue> {
        if !text.starts_with("postgres://") && !text.starts_with("postgresql://") {
            return Err(
                r#"expected a URL such as "postgres://user:password@host/database""#.into(),
            );
        }
        let (rest, tls) = split_off_tls(text);
        // The driver would take the rest of the password for a host, and name that in its errors.
        if rest.matches('@').count() > 1 {
            return Err("write each @ in the user or the password as %40".into());
        }
        let mut connection: tokio_postgres::Config = rest.parse().map_err(explain)?;
        if connection.get_hosts().is_empty() {
            return Err("the URL names no host".into());
        }

        let wants_system = tls.root_cert.as_deref() == Some("system");
        let authorities = tls.root_cert.filter(|_| !wants_system).map(PathBuf::from);
        let default_mode = if wants_system {
            "verify-full"
        } else {
            "prefer"
        };
        let least_check = match authorities.is_some() || wants_system {
            true => CertificateCheck::Issuer,
            false => CertificateCheck::Nothing,
        };
        let (mode, check) = match tls.mode.as_deref().unwrap_or(default_mode) {
            "disable" => (SslMode::Disable, CertificateCheck::Nothing),
            "allow" | "prefer" => (SslMode::Prefer, least_check),
            "require" => (SslMode::Require, least_check),
            "verify-ca" => (SslMode::Require, CertificateCheck::Issuer),
            "verify-full" => (SslMode::Require, CertificateCheck::IssuerAndName),
            _ => {
                return Err(
                    "sslmode: expected disable, prefer, require, verify-ca or verify-full".into(),
                );
            }
        };
        connection.ssl_mode(mode);
        // Anyone can get a certificate for some name from a public authority.
        if check == CertificateCheck::Issuer && authorities.is_none() {
            return Err(
                "name your own authority in sslrootcert, or use sslmode=verify-full".into(),
            );
        }
        let identity = match (tls.cert, tls.key) {
            (Some(cert), Some(key)) => Some((cert.into(), key.into())),
            (None, None) => None,
            _ => return Err("give both sslcert and sslkey".into()),
        };
        Ok(Self {
            connection,
            check,
            authorities,
            identity,
        })
    }
}

/// Returns the URL without its parameters about TLS, and those parameters.
fn split_off_tls(url: &str) -> (String, TlsParameters) {
    // The driver lets a password have a question mark.
    let host_start = url.find('@').unwrap_or(0);
    let query_start = url[host_start..]
        .find('?')
        .map_or(url.len(), |at| host_start + at);
    let (base, query) = url.split_at(query_start);

    let mut tls = TlsParameters::default();
    let mut others = Vec::new();
    for pair in query.trim_start_matches('?').split_terminator('&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let value = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        match key {
            "sslmode" => tls.mode = value,
            "sslrootcert" => tls.root_cert = value,
            "sslcert" => tls.cert = value,
            "sslkey" => tls.key = value,
            _ => others.push(pair),
        }
    }
    (format!("{base}?{}", others.join("&")), tls)
}

/// The driver's cause names the part that is wrong, and not its value.
fn explain(error: tokio_postgres::Error) -> InvalidValue {
    match error.source() {
        Some(cause) => format!("the URL can't be used: {cause}").into(),
        None => "the URL can't be used".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_parameters_mean_what_they_do_to_psql() {
        use CertificateCheck::*;
        for (query, mode, check) in [
            ("", SslMode::Prefer, Nothing),
            ("?sslmode=disable", SslMode::Disable, Nothing),
            (
                "?sslmode=require&connect_timeout=3",
                SslMode::Require,
                Nothing,
            ),
            (
                "?sslmode=require&sslrootcert=%2Fca.pem",
                SslMode::Require,
                Issuer,
            ),
            ("?sslmode=verify-full", SslMode::Require, IssuerAndName),
            ("?sslrootcert=system", SslMode::Require, IssuerAndName),
        ] {
            let url = StoreUrl::parse(&format!("postgres://ann:a?b@db/mcp{query}")).unwrap();
            assert_eq!(
                (url.connection.get_ssl_mode(), url.check),
                (mode, check),
                "{query}"
            );
            assert_eq!(url.connection.get_password(), Some(&b"a?b"[..]));
        }
    }

    #[test]
    fn a_bad_url_is_explained_without_its_password() {
        for (url, cause) in [
            ("mysql://ann:MARKER@db/mcp", "postgres://"),
            ("postgres://ann:a@MARKER@db/mcp", "%40"),
            ("postgres://ann:MARKER@db:port/mcp", "port"),
            ("postgres://ann:MARKER@/mcp", "no host"),
            ("postgres://ann:MARKER@db/mcp?sslmode=yes", "sslmode"),
            (
                "postgres://ann:MARKER@db/mcp?sslmode=verify-ca",
                "sslrootcert",
            ),
            ("postgres://ann:MARKER@db/mcp?sslcert=a", "sslkey"),
            ("postgres://ann:MARKER@db/mcp?colour=MARKER", "colour"),
        ] {
            let error = StoreUrl::parse(url).err().unwrap().to_string();
            assert!(
                error.contains(cause) && !error.contains("MARKER"),
                "{error}"
            );
        }
    }
}
