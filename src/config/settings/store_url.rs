//! The URL of a PostgreSQL store. Its parameters mean what they do to `psql`.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use crate::config::InvalidValue;
use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Setting};
use crate::config::read::values::setting;

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, PartialEq)]
pub struct StoreUrl {
    /// How to connect to each of its hosts. There is at least one.
    pub hosts: Vec<Config>,
    pub check: CertificateCheck,
    /// A PEM file with the only authorities to trust. Without one, the system's are trusted.
    pub authorities: Option<PathBuf>,
    /// The PEM files of the proxy's own certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub needs_tls_1_3: bool,
    pub sends_host_name: bool,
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

/// The parameters that the driver leaves to its user, or reads otherwise than `psql` does.
const OWN_PARAMETERS: [&str; 9] = [
    "host",
    "hostaddr",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "sslsni",
    "ssl_min_protocol_version",
];

/// A URL taken apart, with the rest in the driver's words.
struct Parts<'a> {
    /// The hosts and ports before the path.
    authority: &'a str,
    own: HashMap<&'a str, String>,
    /// A URL with no host.
    rest: String,
}

impl StoreUrl {
    /// No error quotes the URL, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, InvalidValue> {
        if !text.starts_with("postgres://") && !text.starts_with("postgresql://") {
            return Err(
                r#"expected a URL such as "postgres://user:password@host/database""#.into(),
            );
        }
        let mut parts = Parts::of(text)?;
        let mut common: Config = parts.rest.parse().map_err(explain)?;
        let mut take = |key| parts.own.remove(key);

        let root_cert = take("sslrootcert");
        let wants_system = root_cert.as_deref() == Some("system");
        let authorities = root_cert.filter(|_| !wants_system).map(PathBuf::from);
        let default_mode = if wants_system {
            "verify-full"
        } else {
            "prefer"
        };
        let least_check = match authorities.is_some() || wants_system {
            true => CertificateCheck::Issuer,
            false => CertificateCheck::Nothing,
        };
        let (mode, check) = match take("sslmode").as_deref().unwrap_or(default_mode) {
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
        common.ssl_mode(mode);
        // Anyone can get a certificate for some name from a public authority.
        if check == CertificateCheck::Issuer && authorities.is_none() {
            return Err(
                "name your own authority in sslrootcert, or use sslmode=verify-full".into(),
            );
        }
        let identity = match (take("sslcert"), take("sslkey")) {
            (Some(cert), Some(key)) => Some((cert.into(), key.into())),
            (None, None) => None,
            _ => return Err("give both sslcert and sslkey".into()),
        };
        Ok(Self {
            check,
            authorities,
            identity,
            needs_tls_1_3: take("ssl_min_protocol_version")
                .is_some_and(|version| version.eq_ignore_ascii_case("TLSv1.3")),
            sends_host_name: take("sslsni").is_none_or(|flag| flag != "0"),
            hosts: parts.hosts(common)?,
        })
    }
}

impl<'a> Parts<'a> {
    fn of(url: &'a str) -> Result<Self, InvalidValue> {
        // A password may have a slash or a question mark.
        let host_start = url.find('@').or(url.find("//").map(|at| at + 1));
        let (start, rest) = url.split_at(host_start.map_or(0, |at| at + 1));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));

        let mut own = HashMap::new();
        let mut others = Vec::new();
        for pair in query.split_terminator('&') {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            if OWN_PARAMETERS.contains(&key) {
                own.insert(key, percent_decode_str(value).decode_utf8_lossy().into());
            } else if let Some((key, value)) = in_drivers_words(key, value) {
                others.push(format!("{key}={value}"));
            }
        }
        let rest = format!("{start}/{database}?{}", others.join("&"));
        // The rest of a password would be taken for a host or a parameter, and named in errors.
        if authority.contains('@') || rest.matches('@').count() > 1 {
            return Err("write each @ in the user or the password as %40".into());
        }
        Ok(Self {
            authority,
            own,
            rest,
        })
    }

    /// The parameters `host` and `port` replace those before the path.
    fn hosts(&self, mut common: Config) -> Result<Vec<Config>, InvalidValue> {
        let in_authority: Config =
            (format!("postgres://{}", self.authority).parse()).map_err(explain)?;
        let list = |key| self.own.get(key).map(|list| list.split(','));
        let names: Vec<&str> = match list("host") {
            Some(names) => names.collect(),
            None => in_authority.get_hosts().iter().map(name_of).collect(),
        };
        let ports: Vec<u16> = match list("port") {
            Some(ports) => (ports.map(str::parse).collect::<Result<_, _>>())
                .or(Err("port: expected a number for each host"))?,
            None => in_authority.get_ports().into(),
        };
        let addresses = list("hostaddr").into_iter().flatten().map(str::parse);
        let addresses: Vec<_> = (addresses.collect::<Result<_, _>>())
            .or(Err("hostaddr: expected an IP address for each host"))?;

        let count = names.len().max(addresses.len());
        if count == 0 {
            return Err("the URL names no host".into());
        }
        // Of a primary and its standbys, only the primary is of use.
        if count > 1 && common.get_target_session_attrs() == TargetSessionAttrs::Any {
            common.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        let for_host = |index: usize| {
            let mut config = common.clone();
            names.get(index).map(|name| config.host(*name));
            addresses
                .get(index)
                .map(|address| config.hostaddr(*address));
            let port = ports.get(index).or(ports.first());
            config.port(port.copied().unwrap_or(DEFAULT_PORT));
            config
        };
        Ok((0..count).map(for_host).collect())
    }
}

fn name_of(host: &Host) -> &str {
    match host {
        Host::Tcp(name) => name,
        Host::Unix(folder) => folder.to_str().unwrap_or_default(),
    }
}

/// `None` for a parameter that asks for nothing but what is done anyway. One that would restrict
/// the connection in a way that the driver can't is left in, so that the driver refuses it by name.
fn in_drivers_words<'a>(key: &'a str, value: &'a str) -> Option<(&'a str, &'a str)> {
    match (key, value) {
        ("keepalives_count", "0")
        | ("gssencmode", "disable" | "prefer")
        | ("sslcertmode", "allow")
        | ("ssl_max_protocol_version", "TLSv1.3")
        | ("client_encoding" | "fallback_application_name" | "sslcompression", _)
        | ("gssdelegation" | "gsslib" | "krbsrvname", _) => None,
        ("keepalives_count", _) => Some(("keepalives_retries", value)),
        ("target_session_attrs", "primary") => Some((key, "read-write")),
        _ => Some((key, value)),
    }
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
                (url.hosts[0].get_ssl_mode(), url.check),
                (mode, check),
                "{query}"
            );
            assert_eq!(url.hosts[0].get_password(), Some(&b"a?b"[..]));
        }
    }

    #[test]
    fn hosts_and_ports_are_paired_as_psql_pairs_them() {
        for (place, expected) in [
            ("a", &[("a", 5432)][..]),
            ("a/mcp?port=7", &[("a", 7)]),
            ("a:1,[::1]:2,c", &[("a", 1), ("::1", 2), ("c", 5432)]),
            ("a,b?port=7", &[("a", 7), ("b", 7)]),
            ("a:7/mcp?host=b", &[("b", 7)]),
            ("/mcp?host=%2Frun,b&port=1,2", &[("/run", 1), ("b", 2)]),
        ] {
            let url = StoreUrl::parse(&format!("postgres://ann@{place}")).unwrap();
            let hosts = url.hosts.iter();
            let found = hosts.map(|it| (name_of(&it.get_hosts()[0]), it.get_ports()[0]));
            assert_eq!(Vec::from_iter(found), expected, "{place}");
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
            ("postgres://ann:a@b/MARKER@db/mcp", "%40"),
            ("postgres://ann:MARKER@db?gssencmode=require", "gssencmode"),
            ("postgres://ann:MARKER@db?sslcrl=revoked.pem", "sslcrl"),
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
