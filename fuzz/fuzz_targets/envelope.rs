//! Parsing agrees with `serde_json`, and whatever is spliced stays valid JSON with its other members untouched.

#![no_main]

use bytes::Bytes;
use mcp_sidecar_fuzz::incoming;
use mcp_sidecar_fuzz::wire::headers::ParamHeader;
use mcp_sidecar_fuzz::wire::{
    Collector, Era, Framing, Json, JsonError, Malformed, MemoryBudget, Message, Method, Object,
    Priority, Reply, Revision, era,
};

fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes)
        .is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
}

fn splice(original: &Object) {
    let edited = original
        .clone()
        .with("name", "new")
        .to_json()
        .object()
        .expect("still an object");
    let others = |object: &Object| {
        object
            .entries()
            .filter(|(key, _)| *key != "name")
            .map(|(_, value)| value)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (edited.str("name").as_deref(), others(&edited)),
        (Some("new"), others(original))
    );

    let whole = original.to_json();
    let mut outputs = vec![
        whole.splice_strings(|_, text| Some(format!("{text}\""))),
        era::legacy_tool(&whole),
    ];
    for era in [Era::Legacy, Era::Modern] {
        let mut params = original.clone();
        let empty = &Json::EMPTY_OBJECT;
        era::adapt_request(&mut params, era, empty, empty, None);
        outputs.push(Some(params.to_json()));
    }
    for (method, revision) in [
        (Method::CallTool, Revision::Nov2024),
        (Method::GetPrompt, Revision::Nov2024),
        (Method::ReadResource, Revision::MODERN),
    ] {
        let mut reply = Reply::Result(original.clone());
        era::adapt_reply(&mut reply, &method, revision);
        outputs.push(Some(reply.payload().to_json()));
    }
    assert!(
        outputs
            .iter()
            .flatten()
            .all(|json| is_json(json.text().as_bytes()))
    );
    ParamHeader::find_all(&whole)
        .iter()
        .flatten()
        .for_each(|marked| drop(marked.value(original)));
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let bytes = Bytes::copy_from_slice(data);
    Message::parse_batch(&bytes);
    if let Err(fault) = Message::parse(bytes.clone()) {
        let budget = MemoryBudget::with_message_limit(usize::MAX);
        let frame = Collector::new(budget.reserve(Priority::Reply)).finish(bytes.clone());
        incoming::salvage(&frame, fault);
    }
    let message = match Message::parse(bytes) {
        Ok(message) => message,
        Err(Malformed::Syntax(JsonError::TooWide(_))) => return,
        Err(error) => return assert_eq!(is_json(data), !matches!(error, Malformed::Syntax(_))),
    };
    let encoded = message.encode(Framing::Bare);
    assert!(
        is_json(data)
            && is_json(&encoded)
            && !encoded.contains(&b'\n')
            && !encoded.contains(&b'\r')
    );
    assert_eq!(
        Message::parse(encoded.clone())
            .expect("it reads its own output")
            .encode(Framing::Bare),
        encoded
    );

    let payload = match &message {
        Message::Request(request) => &request.params,
        Message::Notification { params, .. } => params,
        Message::Response { reply, .. } => reply.payload(),
    };
    let (sent, kept) = (
        String::from_utf8_lossy(data).replace(['\r', '\n'], " "),
        payload.to_json(),
    );
    assert!(payload.is_empty() || sent.contains(kept.text()));
    splice(payload);
});
