//! A call's arguments and result, as `captureCalls` keeps them: cut short, with known secrets masked.

use crate::config::Redactor;
use crate::wire::Json;

const MAX_KEPT_BYTES: usize = 8 << 10;
/// Masking comes before the cut and reads this far past it, so that no secret is cut in two.
const MAX_SECRET_BYTES: usize = 64 << 10;

pub enum Capture {
    /// More secrets may become known, so nothing is masked yet. The arguments share the call's buffer.
    InFlight {
        arguments: Json,
        secrets: Redactor,
    },
    Ended(CapturedText),
}

#[derive(Clone, serde::Serialize, schemars::JsonSchema)]
pub struct CapturedText {
    arguments: String,
    result: Option<String>,
}

impl Capture {
    pub fn add_secrets(&mut self, more: Redactor) {
        if let Self::InFlight { secrets, .. } = self {
            secrets.extend([more]);
        }
    }

    pub fn end(&mut self, result: Option<&Json>) {
        *self = Self::Ended(self.text_with(result));
    }

    pub fn text(&self) -> CapturedText {
        self.text_with(None)
    }

    fn text_with(&self, result: Option<&Json>) -> CapturedText {
        match self {
            Self::InFlight { arguments, secrets } => CapturedText {
                arguments: excerpt(arguments, secrets),
                result: result.map(|result| excerpt(result, secrets)),
            },
            Self::Ended(text) => text.clone(),
        }
    }
}

fn excerpt(json: &Json, secrets: &Redactor) -> String {
    let whole = json.text();
    let masked =
        secrets.redact_json(&whole[..whole.floor_char_boundary(MAX_KEPT_BYTES + MAX_SECRET_BYTES)]);
    match masked.len() > MAX_KEPT_BYTES {
        true => format!("{}…", &masked[..masked.floor_char_boundary(MAX_KEPT_BYTES)]),
        false => masked,
    }
}
