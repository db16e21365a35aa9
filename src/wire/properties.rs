//! Property tests: splicing touches only what it is asked to, and framing ignores chunk boundaries.

use bytes::{Bytes, BytesMut};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio_util::codec::Decoder;

use super::*;

fn blank() -> impl Strategy<Value = String> {
    "[ \t]{0,2}"
}

/// JSON as text, with the spellings that a typed round trip would lose.
fn value() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        r#""([a-zé世{}\[\],: ]|\\[n"\\]|\\ud83d){0,6}""#,
        r"-?[1-9][0-9]{0,30}(\.[0-9]{1,3}0)?([eE]\+?[1-4]00)?",
        "null|true|false",
    ];
    leaf.prop_recursive(3, 16, 4, |inner| {
        let array = prop::collection::vec(inner.clone(), 0..4)
            .prop_map(|items| format!("[{}]", items.join(" ,")));
        prop_oneof![
            array,
            members(inner).prop_map(|members| format!("{{{}}}", members.join(",")))
        ]
    })
}

fn members(value: impl Strategy<Value = String>) -> impl Strategy<Value = Vec<String>> {
    let member = (
        blank(),
        r"[a-c]{1,2}|\\u0061|_meta",
        blank(),
        value,
        blank(),
    );
    prop::collection::vec(
        member.prop_map(|(a, key, b, value, c)| format!("{a}\"{key}\"{b}:{a}{value}{c}")),
        0..4,
    )
}

fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes)
        .is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
}

fn cut(stream: &[u8], sizes: &[usize]) -> Vec<Bytes> {
    let mut rest = Bytes::copy_from_slice(stream);
    let mut chunks: Vec<Bytes> = sizes
        .iter()
        .map(|&size| rest.split_to(size.min(rest.len())))
        .collect();
    chunks.push(rest);
    chunks
}

fn lines(chunks: Vec<Bytes>, limit: usize) -> Vec<Frame> {
    let mut decoder =
        LineDecoder::new(MemoryBudget::with_message_limit(limit).reserve(Priority::Reply));
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for chunk in chunks {
        buffer.extend_from_slice(&chunk);
        frames.extend(std::iter::from_fn(|| decoder.decode(&mut buffer).unwrap()));
    }
    frames.extend(decoder.decode_eof(&mut buffer).unwrap());
    frames
}

fn events(chunks: Vec<Bytes>, limit: usize) -> (Vec<SseEvent>, Option<String>) {
    let mut decoder =
        SseDecoder::new(MemoryBudget::with_message_limit(limit).reserve(Priority::Reply));
    let mut events = Vec::new();
    for mut chunk in chunks {
        events.extend(std::iter::from_fn(|| decoder.decode(&mut chunk)));
    }
    (events, decoder.last_id)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn splicing_changes_only_the_named_field(before in members(value()), after in members(value()), old in value()) {
        let params = |name: &str| {
            format!("{{{}}}", [&before[..], &[format!(r#" "n\u0061me" : {name} "#)], &after[..]].concat().join(","))
        };
        let sent = format!(r#"{{"params":{},"method":"tools/call","id":"a","jsonrpc":"2.0"}}"#, params(&old));
        let Ok(Message::Request(mut request)) = Message::parse(sent.into()) else { panic!("not a request") };
        request.id = Json::of(&7);
        request.params.set("name", "new");
        let expected = format!(r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{}}}"#, params("\"new\""));
        prop_assert_eq!(Message::Request(request).encode(Framing::Bare), expected);
    }

    #[test]
    fn a_result_crosses_to_the_modern_era_and_back_unchanged(members in members(value())) {
        let result = format!("{{{}}}", members.join(","));
        let mut reply = Reply::Result(Json::parse(result.clone()).unwrap().object().unwrap());
        era::adapt_reply(&mut reply, &Method::ReadResource, Revision::MODERN);
        era::adapt_reply(&mut reply, &Method::ReadResource, Revision::LAST_LEGACY);
        prop_assert_eq!(reply.payload().to_json().into_bytes(), result);
    }

    #[test]
    fn objects_are_accepted_exactly_when_serde_accepts_them(value in value(), at: prop::sample::Index, byte in 0..128u8) {
        let mut text = format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"_meta":{value}}}}}"#).into_bytes();
        let at = at.index(text.len());
        text[at] = byte;
        let valid = is_json(&text);
        prop_assert_eq!(!matches!(Message::parse(text.into()), Err(Malformed::Syntax(_))), valid);
    }

    #[test]
    fn the_scanner_agrees_with_serde_on_every_change_of_one_byte(value in value(), at: prop::sample::Index) {
        // Long enough for the change to fall in and between the blocks that strings are scanned in.
        let mut text = format!(r#"[{value},"some words \u00e9 and then more of them\/",-0.5E-1,{{}}]"#).into_bytes();
        let at = at.index(text.len());
        for byte in 0..128 {
            text[at] = byte;
            for text in [&text[..], &text[..=at]] {
                prop_assert_eq!(Json::parse(text.to_vec()).is_ok(), is_json(text), "{}", text.escape_ascii());
            }
        }
    }

    #[test]
    fn an_oversized_reply_keeps_its_id(value in value()) {
        let line = format!("{{\"result\":{{\"v\":{value}}},\"jsonrpc\":\"2.0\",\"id\":9}}\n");
        let [frame @ Frame::Oversized(..)] = &lines(vec![line.into()], 10)[..] else { panic!("not oversized") };
        let kept = matches!(frame.parse(), Ok(Message::Response { id, .. }) if id.text() == "9");
        prop_assert!(kept);
    }

    #[test]
    fn lines_do_not_depend_on_chunks(stream in "[aé{}\"\r\n]{0,60}", sizes: Vec<u8>, limit in 1..20usize) {
        let sizes: Vec<usize> = sizes.iter().map(|size| usize::from(size % 5)).collect();
        prop_assert_eq!(lines(cut(stream.as_bytes(), &sizes), limit), lines(vec![stream.into()], limit));
    }

    #[test]
    fn events_do_not_depend_on_chunks(stream in "(data:|id:|event:|:| |é|x|\r|\n){0,50}", sizes: Vec<u8>, limit in 1..20usize) {
        let sizes: Vec<usize> = sizes.iter().map(|size| usize::from(size % 5)).collect();
        prop_assert_eq!(events(cut(stream.as_bytes(), &sizes), limit), events(vec![stream.into()], limit));
    }
}

#[test]
fn events_join_their_data_lines_and_skip_what_is_empty() {
    let stream = "\u{feff}: hi\r\n\r\nid: 4\r\ndata:\r\n\r\nevent: e\rdata: a\r\ndata:  b\n\nid: 5\ndata: cut";
    let event = SseEvent {
        name: "e".into(),
        data: Frame::Whole(Bytes::from("a\n b").into()),
    };
    assert_eq!(
        events(vec![stream.into()], 99),
        (vec![event], Some("4".into()))
    );
}

#[test]
fn line_breaks_become_spaces_only_between_tokens() {
    assert_eq!(
        Json::parse("{\r\n\"a\":\n1}").unwrap().text(),
        "{  \"a\": 1}"
    );
    assert!(Json::parse("\"a\nb\"").is_err());
}

#[test]
fn no_depth_overflows_the_stack() {
    assert!(Json::parse("[{\"a\":".repeat(200_000) + "0" + &"}]".repeat(200_000)).is_ok());
}

#[test]
fn a_syntax_error_counts_from_the_start_of_the_message() {
    let error = Message::parse(r#"{"id":1,"params":{"a":[1,]}}"#.into()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "Parse error: expected a value at byte 25"
    );
}

#[test]
fn keys_that_another_parser_would_merge_are_ambiguous() {
    let ambiguous = |text: &'static str| {
        Json::literal(text)
            .object()
            .unwrap()
            .ambiguous_key()
            .is_some()
    };
    assert!(ambiguous(r#"{"name":1,"n\u0061me":2}"#));
    assert!(ambiguous(r#"{"name":1,"Name":2}"#));
    assert!(ambiguous(r#"{"arguments":1,"argumentſ":2}"#));
    assert!(!ambiguous(r#"{"name":1,"arguments":2}"#));
}

#[test]
fn strings_are_spliced_at_any_depth_but_keys_are_not() {
    let json = Json::literal(r#"{"a" : ["a", {"b":"a"}, 1.10], "c":"\ud83d"}"#);
    let spliced = json
        .splice_strings(|keys, text| (text == "a").then(|| keys.len().to_string()))
        .unwrap();
    assert_eq!(
        spliced.text(),
        r#"{"a" : ["1", {"b":"2"}, 1.10], "c":"\ud83d"}"#
    );
}

#[test]
fn a_large_message_holds_its_room_until_its_last_slice_is_gone() {
    let memory = MemoryBudget::with_message_limit(0);
    memory.resize(100_000, 100_000);
    let share = std::sync::Arc::<Share>::default();
    let collect = |priority| {
        let reservation = memory.reserve(priority).within(share.clone());
        Collector::new(reservation).finish(vec![b' '; 60_000].into())
    };
    let Frame::Whole(first) = collect(Priority::Request) else {
        panic!("there was room")
    };
    let slice = first.into_bytes().slice(..1);
    assert!(matches!(
        collect(Priority::Request),
        Frame::Oversized(Oversized {
            excess: LimitExceeded::Total,
            ..
        })
    ));
    assert!(matches!(collect(Priority::Reply), Frame::Whole(_)));
    drop(slice);
    assert_eq!(memory.used(), 0);
}

#[test]
fn an_oversized_request_still_shows_that_it_may_be_a_retry() {
    for (params, expected) in [
        (r#"{"_meta":{"mcp-sidecar\/idempotencyKey":"k"}}"#, true),
        (r#"{"arguments":{},"requestState":"s"}"#, true),
        (r#"{"arguments":{"a":{"requestState":"s"}}}"#, false),
    ] {
        let line = format!(r#"{{"id":1,"params":{params}}}"#);
        let [Frame::Oversized(oversized)] = &lines(cut(line.as_bytes(), &[3; 30]), 10)[..] else {
            panic!("not oversized")
        };
        assert_eq!(oversized.may_follow_a_call, expected, "{params}");
    }
}
