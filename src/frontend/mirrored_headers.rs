//! Tells a request's era, and holds the modern era's headers against the body that they mirror.

use http::{HeaderMap, HeaderName};

use crate::relay::unsupported_version;
use crate::wire::{Era, Method, Reply, Request, Revision, headers, meta};

pub fn names_version(request: &Request) -> bool {
    meta::get(&request.params, meta::PROTOCOL_VERSION).is_some()
}

pub fn is_initialize(request: &Request) -> bool {
    request.method == Method::Initialize && !names_version(request)
}

/// The era of an HTTP request, if its headers are as that era wants them.
pub fn check(given: &HeaderMap, request: &Request) -> Result<Era, Reply> {
    let header = given
        .get(headers::PROTOCOL_VERSION)
        .map(|value| value.to_str().unwrap_or_default());
    let Some(version) = meta::get(&request.params, meta::PROTOCOL_VERSION) else {
        return match header.map(|name| name.parse::<Revision>().map_err(|_| name)) {
            _ if request.method == Method::Initialize => Ok(Era::Legacy),
            Some(Err(unknown)) => Err(unsupported_version(unknown)),
            Some(Ok(revision)) if !given.contains_key(headers::SESSION_ID) => Ok(revision.era()),
            _ => Ok(Era::Legacy),
        };
    };
    let subject = request
        .method
        .subject_key()
        .and_then(|key| request.params.str(key));
    mirrors(
        given,
        &headers::PROTOCOL_VERSION,
        version.as_str().as_deref(),
    )?;
    mirrors(given, &headers::METHOD, Some(request.method.as_ref()))?;
    mirrors(given, &headers::NAME, subject.as_deref()).map(|()| Era::Modern)
}

/// With nothing in the body to mirror, it is the body that is at fault, and that is found later.
fn mirrors(given: &HeaderMap, name: &HeaderName, in_body: Option<&str>) -> Result<(), Reply> {
    let mut values = given.get_all(name).into_iter();
    let agrees =
        values.next().and_then(headers::decode).as_deref() == in_body && values.next().is_none();
    if agrees || in_body.is_none() {
        Ok(())
    } else {
        Err(Reply::header_mismatch(name.as_str()))
    }
}
