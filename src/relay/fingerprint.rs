//! A digest of what a call asks for, which is the same however a retry spells it.

use sha2::{Digest, Sha256};

use crate::wire::{Json, Object};

/// Each level is parsed anew, so below this depth the spelling counts.
const MAX_DEPTH: usize = 12;
/// And so it does in values this large, which would take many times their size to split.
const MAX_SPLIT_BYTES: usize = 256 << 10;

pub fn of_call(subject: &str, params: &Object) -> [u8; 32] {
    let mut digest = Sha256::new();
    part(&mut digest, b's', subject);
    value(
        &mut digest,
        &params.get("arguments").unwrap_or(Json::EMPTY_OBJECT),
        0,
    );
    digest.finalize().into()
}

/// Key order, white space and escapes don't count. Numbers go by their text, so that no two are rounded into one.
fn value(digest: &mut Sha256, json: &Json, depth: usize) {
    let may_split = depth < MAX_DEPTH && json.text().len() <= MAX_SPLIT_BYTES;
    if let Some(text) = json.as_str() {
        part(digest, b's', &text);
    } else if let Some(object) = may_split.then(|| json.object()).flatten() {
        let mut members: Vec<_> = object.entries().collect();
        members.sort_by_key(|&(key, _)| key);
        part(digest, b'{', &members.len().to_string());
        for (key, member) in members {
            part(digest, b's', key);
            value(digest, &member, depth + 1);
        }
    } else if let Some(elements) = may_split.then(|| json.elements()).flatten() {
        part(digest, b'[', &elements.len().to_string());
        elements
            .iter()
            .for_each(|element| value(digest, element, depth + 1));
    } else {
        part(digest, b'=', json.text());
    }
}

fn part(digest: &mut Sha256, kind: u8, text: &str) {
    digest.update([kind]);
    digest.update((text.len() as u64).to_le_bytes());
    digest.update(text);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_does_not_count_but_every_digit_does() {
        let of = |arguments| {
            of_call(
                "t",
                &Object::default().with("arguments", Json::literal(arguments)),
            )
        };
        assert_eq!(
            of(r#"{"a":[1,"é"],"b":{}}"#),
            of(r#"{ "b": {}, "a": [1, "\u00e9"] }"#)
        );
        assert_ne!(
            of(r#"{"n":12345678901234567890123}"#),
            of(r#"{"n":12345678901234567890124}"#)
        );
        assert_ne!(of(r#"{"a":"1"}"#), of(r#"{"a":1}"#));
    }
}
