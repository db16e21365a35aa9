//! The small parsers of what callers and servers send: `X-Mcp-Tools`, `Keep-Alive`, paths under
//! `mountAs`, and halves of surrogate pairs.

#![no_main]

use http::{HeaderMap, HeaderValue};
use mcp_sidecar_fuzz::prefix::{self, Prefix};
use mcp_sidecar_fuzz::safe_age::{self, SafeAge};
use mcp_sidecar_fuzz::tool_filter::ToolFilter;
use mcp_sidecar_fuzz::wire::Json;

fn read_as_headers(value: HeaderValue, name: &str) {
    if let Ok(filter) = ToolFilter::parse(&value) {
        let is_matched = filter.matches(name);
        let globs = value.to_str().expect("it is ASCII");
        if !globs.contains(['*', '?', '[', '\\']) {
            assert_eq!(is_matched, globs.split(',').any(|it| it.trim() == name));
        }
    }
    let mut headers = HeaderMap::new();
    headers.insert("keep-alive", value);
    if let Some(timeout) = safe_age::stated_timeout(&headers) {
        let mut age = SafeAge::default();
        age.state(timeout);
        assert!(age.get() <= timeout);
    }
}

fn mount(text: &str) {
    let prefixes = Vec::from_iter(Prefix::as_url_and_path("/w".as_ref(), "/a b/c".as_ref()));
    let in_text = prefix::replace_in_text(&prefixes, text);
    let in_path = prefix::replace_in_path(&prefixes, text);
    assert!(text.contains("/w") || in_text.or(in_path).is_none());
}

fn mend_string(contents: &str) {
    let Ok(json) = Json::parse(format!("\"{contents}\"")) else {
        return;
    };
    let mended = json.clone().without_lone_surrogates();
    assert!(mended.as_str().is_some());
    assert!(json.as_str().is_none() || mended == json);
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (first, rest) = text.split_once('\n').unwrap_or((text, "a"));
    if let Ok(value) = HeaderValue::from_str(first) {
        read_as_headers(value, rest);
    }
    mount(text);
    mend_string(text);
});
