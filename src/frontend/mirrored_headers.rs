//! Determines a request's era, and checks that the modern era's headers match the body.

use http::{HeaderMap, HeaderName};

use crate::relay::unsupported_version;
use crate::wire::{Era, Method, Request, Revision, RpcError, headers, meta};

/// Whether the request has a protocol version in its `_meta`, as modern requests do.
pub fn names_version(request: &Request) -> bool {
    meta::has(&request.params, meta::PROTOCOL_VERSION)
}

/// Whether the request is the `initialize` that opens a legacy session.
pub fn is_initialize(request: &Request) -> bool {
    request.method == Method::Initialize && !names_version(request)
}

/// Returns the era of an HTTP request, or an error if its headers break that era's rules.
pub fn check(request_headers: &HeaderMap, request: &Request) -> Result<Era, RpcError> {
    let Some(version) = meta::get(&request.params, meta::PROTOCOL_VERSION) else {
        return era_from_headers(request_headers, request);
    };
    let subject = request
        .method
        .subject_key()
        .and_then(|key| request.params.str(key));
    check_header(
        request_headers,
        &headers::PROTOCOL_VERSION,
        version.as_str().as_deref(),
    )?;
    check_header(
        request_headers,
        &headers::METHOD,
        Some(request.method.as_ref()),
    )?;
    check_header(request_headers, &headers::NAME, subject.as_deref())?;
    Ok(Era::Modern)
}

/// Returns the era of a request whose body names no protocol version.
fn era_from_headers(request_headers: &HeaderMap, request: &Request) -> Result<Era, RpcError> {
    if request.method == Method::Initialize {
        return Ok(Era::Legacy);
    }
    let Some(header) = request_headers.get(headers::PROTOCOL_VERSION) else {
        return Ok(Era::Legacy);
    };
    let version = header.to_str().unwrap_or_default();
    let Ok(revision) = version.parse::<Revision>() else {
        return Err(unsupported_version(version));
    };
    if request_headers.contains_key(headers::SESSION_ID) {
        return Ok(Era::Legacy);
    }
    Ok(revision.era())
}

/// Checks that a header appears once and equals the value in the body. If the body lacks the value,
/// the check passes: the body is at fault, and a later step reports that.
fn check_header(
    request_headers: &HeaderMap,
    name: &HeaderName,
    in_body: Option<&str>,
) -> Result<(), RpcError> {
    let mut values = request_headers.get_all(name).into_iter();
    let is_equal =
        values.next().and_then(headers::decode).as_deref() == in_body && values.next().is_none();
    if is_equal || in_body.is_none() {
        Ok(())
    } else {
        Err(RpcError::header_mismatch(name.as_str()))
    }
}
