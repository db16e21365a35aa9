//! A step of a call: cut a result that is longer than the profile's `maxResultChars`.
//!
//! The text of all its blocks becomes one text, of which the result keeps the first page.
//! Structured content can't be cut and stay valid, so it is kept whole, as a text of its own. The
//! proxy's notices stay in the result.

use crate::relay::context::RequestContext;
use crate::relay::long_results::Cursor;
use crate::wire::era::{self, STRUCTURED_CONTENT};
use crate::wire::notice::Notices;
use crate::wire::{Json, Object, meta};

pub fn paginate(request: &RequestContext, limit: usize, result: &mut Object) {
    // No character is shorter than a byte.
    if result.size() <= limit {
        return;
    }
    let mut paged = result.clone();
    let notices = Notices::take_from(&mut paged);
    if cut(request, limit, &mut paged) {
        *result = paged;
        if let Some(notices) = notices {
            notices.append_to(result);
        }
    }
}

/// Returns whether the result was too long.
fn cut(request: &RequestContext, limit: usize, result: &mut Object) -> bool {
    let keep = |text: &str| request.relay.long_results.keep(&request.caller.id, text);
    let (mut text, other_blocks) = split_content(result);
    let structured = result.get(STRUCTURED_CONTENT);
    let mut structured = structured.filter(|json| is_longer(json.text(), limit));
    if structured.is_none() && !is_longer(&text, limit) {
        return false;
    }
    if structured.is_some() {
        result.remove(STRUCTURED_CONTENT);
    }
    // Servers are advised to repeat their structured content as text.
    structured.take_if(|json| json.text() == text);
    if let Some(json) = structured.take_if(|_| text.is_empty() && other_blocks.is_empty()) {
        text = json.text().into();
    }

    let mut page = Page::new(&text, 0, limit, || keep(&text));
    page.structured = structured.map(|json| keep(json.text()));
    page.write_into(result, other_blocks);
    true
}

/// A part of a long text, and where to go on from it.
pub struct Page<'a> {
    text: &'a str,
    /// The cursor of the next page, and how many bytes are left from there.
    next: Option<(Cursor, usize)>,
    structured: Option<Cursor>,
}

impl<'a> Page<'a> {
    /// The page of `whole` that begins at `offset`. `cursor` is called only if more follows.
    pub fn new(
        whole: &'a str,
        offset: usize,
        limit: usize,
        cursor: impl FnOnce() -> Cursor,
    ) -> Self {
        let text = first_page(&whole[offset..], limit);
        let end = offset + text.len();
        Self {
            text,
            next: (end < whole.len()).then(|| (cursor().at(end, 0), whole.len() - end)),
            structured: None,
        }
    }

    /// A page of a search's matches. `next` has how many bytes are yet to be searched.
    pub fn of_matches(text: &'a str, next: Option<(Cursor, usize)>) -> Self {
        Self {
            text,
            next,
            structured: None,
        }
    }

    /// Makes the page the result's content, followed by how to go on and by `other_blocks`.
    pub fn write_into(self, result: &mut Object, other_blocks: Vec<Json>) {
        let mut blocks = Vec::new();
        if !self.text.is_empty() || other_blocks.is_empty() {
            blocks.push(era::text_block(self.text).to_json());
        }
        blocks.extend(
            self.advice()
                .map(|advice| era::text_block(&advice).to_json()),
        );
        blocks.extend(other_blocks);
        result.set("content", Json::array(&blocks));

        let next = self.next.map(|(cursor, _)| cursor).or(self.structured);
        for (key, cursor) in [
            (meta::CURSOR, next),
            (meta::STRUCTURED_CURSOR, self.structured),
        ] {
            if let Some(cursor) = cursor {
                result
                    .object_or_insert(meta::META)
                    .set(key, &*cursor.to_string());
            }
        }
    }

    fn advice(&self) -> Option<String> {
        let for_text = self.next.map(|(cursor, bytes_left)| {
            format!(
                "The result is cut here, with {bytes_left} bytes to go. Call read_result with {{\"cursor\": \"{cursor}\"}} \
                 for the next page, or add a \"pattern\" for only the lines that match it."
            )
        });
        let for_structured = self.structured.map(|cursor| {
            format!("Its structured content is too long to include; read_result gives that as JSON, from the cursor \"{cursor}\".")
        });
        let sentences: Vec<String> = for_text.into_iter().chain(for_structured).collect();
        (!sentences.is_empty()).then(|| format!("[{}]", sentences.join(" ")))
    }
}

pub fn is_longer(text: &str, limit: usize) -> bool {
    text.len() > limit && text.chars().nth(limit).is_some()
}

/// At most `limit` characters, ending at the end of a line if there is one among them.
pub fn first_page(text: &str, limit: usize) -> &str {
    let Some((end, _)) = text.char_indices().nth(limit) else {
        return text;
    };
    let line_end = text[..end].rfind('\n').map(|newline| newline + 1);
    &text[..line_end.unwrap_or(end)]
}

/// Returns the text of a result's blocks, each starting on a new line, and the blocks with no text.
fn split_content(result: &Object) -> (String, Vec<Json>) {
    let blocks = result.get("content").and_then(|content| content.elements());
    let mut whole = String::new();
    let mut other_blocks = Vec::new();
    for json in blocks.unwrap_or_default() {
        let block = json.object().unwrap_or_default();
        let resource = block.object("resource");
        let text = resource.as_deref().unwrap_or(&block).get("text");
        let Some(text) = text.and_then(|text| text.to_lossy_string()) else {
            other_blocks.push(json);
            continue;
        };
        if !whole.is_empty() && !whole.ends_with('\n') {
            whole.push('\n');
        }
        whole += &text;
        other_blocks.extend(resource.and_then(|resource| link_to(&resource)));
    }
    (whole, other_blocks)
}

/// What is left of an embedded resource once its text has gone into the pages.
fn link_to(resource: &Object) -> Option<Json> {
    let uri = resource.get("uri")?;
    let link = Object::default()
        .with("type", "resource_link")
        .with("name", uri.clone());
    Some(link.with("uri", uri).to_json())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::first_page;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pages_fit_and_end_at_a_line_where_they_can(text in "[aé😀\r\n]{1,60}", limit in 1..20_usize) {
            let page = first_page(&text, limit);
            prop_assert!(text.starts_with(page));
            prop_assert!((1..=limit).contains(&page.chars().count()));
            prop_assert!(page == text || page.ends_with('\n') || !page.contains('\n'));
        }
    }
}
