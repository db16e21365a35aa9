//! What the proxy tells a model beside a tool's result.
//!
//! All of a result's notices are in one text block, the last, and `_meta` lists their codes. The
//! server's own blocks stay as they are.

use super::{Json, Object, era, meta};

/// A server can claim that its last block is a notice, so a longer one doesn't count as such.
const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum NoticeCode {
    #[strum(serialize = "MCP_EARLIER_CALL")]
    EarlierCall,
    #[strum(serialize = "MCP_FILES_CHANGED")]
    FilesChanged,
    #[strum(serialize = "MCP_SESSION_RESET")]
    SessionReset,
}

/// A result's notices, while they are apart from it.
#[derive(Default)]
pub struct Notices {
    codes: Vec<String>,
    text: String,
}

pub fn add(result: &mut Object, code: NoticeCode, text: &str) {
    let code: &str = code.into();
    let mut notices = Notices::take_from(result).unwrap_or_default();
    if !notices.text.is_empty() {
        notices.text.push('\n');
    }
    notices.text += &format!("[{code}: {text}]");
    notices.codes.push(code.into());
    notices.append_to(result);
}

impl Notices {
    /// Removes their block. `None` if the result has no notices.
    pub fn take_from(result: &mut Object) -> Option<Self> {
        let codes: Vec<String> = meta::get(result, meta::NOTICES)?.decode()?;
        let mut blocks = result.get("content")?.elements()?;
        let last = blocks.pop_if(|block| block.text().len() <= MAX_BYTES)?;
        let text: String = last.object()?.decode("text")?;
        // A hook may have replaced the blocks, and kept `_meta`.
        text.strip_prefix('[')?.strip_prefix(codes.first()?)?;
        result.set("content", Json::array(&blocks));
        Some(Self { codes, text })
    }

    pub fn append_to(self, result: &mut Object) {
        let blocks = result.get("content").and_then(|content| content.elements());
        let mut blocks = blocks.unwrap_or_default();
        blocks.push(era::text_block(&self.text).to_json());
        result.set("content", Json::array(&blocks));
        let codes = Json::of(&self.codes);
        result
            .object_or_insert(meta::META)
            .set(meta::NOTICES, codes);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_block_that_has_replaced_the_notices_is_not_taken_for_them() {
        let block = json!({"type": "text", "text": "redacted", "annotations": {"priority": 1}});
        let replaced = json!({"content": [block], "_meta": {meta::NOTICES: ["MCP_FILES_CHANGED"]}});
        let mut result = Json::of(&replaced).object().unwrap();

        add(&mut result, NoticeCode::SessionReset, "lost");
        add(&mut result, NoticeCode::EarlierCall, "old");

        let text = "[MCP_SESSION_RESET: lost]\n[MCP_EARLIER_CALL: old]";
        let expected = json!({
            "content": [block, {"type": "text", "text": text}],
            "_meta": {meta::NOTICES: ["MCP_SESSION_RESET", "MCP_EARLIER_CALL"]},
        });
        assert_eq!(result.to_json().decode::<Value>(), Some(expected));
    }
}
