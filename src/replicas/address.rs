//! The address at which other replicas reach this one.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use url::Host;

use crate::wire::headers;

#[derive(Clone)]
pub struct AdvertisedAddress {
    host: Host,
    port: Option<u16>,
}

impl AdvertisedAddress {
    /// Whatever `given` leaves open is taken from the listener. `None` if that listens on a wildcard,
    /// which names no host.
    pub fn choose(given: Option<Self>, listener: SocketAddr) -> Option<Self> {
        let address = given.or_else(|| listener.to_string().parse().ok())?;
        Some(Self {
            port: address.port.or(Some(listener.port())),
            ..address
        })
    }

    pub fn is_loopback(&self) -> bool {
        headers::is_loopback(&self.host.to_string())
    }
}

impl FromStr for AdvertisedAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a host or an IP address, with or without a port";
        let (host, port) = match (text.parse(), text.rsplit_once(':')) {
            (Ok(IpAddr::V6(ip)), _) => (Ok(Host::Ipv6(ip)), None),
            (_, Some((host, port))) if !text.ends_with(']') => {
                (Host::parse(host), Some(port.parse().or(Err(EXPECTED))?))
            }
            _ => (Host::parse(text), None),
        };
        let host = host.or(Err(EXPECTED))?;
        let is_wildcard = match host {
            Host::Ipv4(ip) => ip.is_unspecified(),
            Host::Ipv6(ip) => ip.is_unspecified(),
            Host::Domain(_) => false,
        };
        if is_wildcard || port == Some(0) {
            return Err("other replicas can't connect to a wildcard");
        }
        Ok(Self { host, port })
    }
}

impl fmt::Display for AdvertisedAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) => write!(formatter, "{}:{port}", self.host),
            None => self.host.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_given_comes_from_the_listener() {
        for (given, listener, chosen) in [
            (None, "127.0.0.1:7300", Some("127.0.0.1:7300")),
            (None, "0.0.0.0:7300", None),
            (None, "[::]:7300", None),
            (Some("10.1.2.3"), "0.0.0.0:7300", Some("10.1.2.3:7300")),
            (Some("fd00::1"), "[::]:7300", Some("[fd00::1]:7300")),
            (Some("[fd00::1]"), "[::]:7300", Some("[fd00::1]:7300")),
            (Some("[fd00::1]:80"), "[::]:7300", Some("[fd00::1]:80")),
            (Some("pod.mcp:80"), "0.0.0.0:7300", Some("pod.mcp:80")),
        ] {
            let given = given.map(|text| text.parse().unwrap());
            let address = AdvertisedAddress::choose(given, listener.parse().unwrap());
            assert_eq!(
                address.map(|address| address.to_string()).as_deref(),
                chosen
            );
        }
        for text in ["0.0.0.0", "http://pod:80", "pod:port", "pod:0", "a b", ""] {
            assert!(text.parse::<AdvertisedAddress>().is_err(), "{text}");
        }
    }
}
