//! A tool's part in an MCP App, which is a page that a client shows and that calls tools by itself.

use crate::wire::{Json, Object, meta};

#[derive(Clone, Copy, Default)]
pub struct AppRole {
    /// Whether a client shows a page when the tool is called.
    pub has_page: bool,
    /// Whether only a page may call it, so that a client keeps it from the model.
    pub is_for_pages_only: bool,
}

impl AppRole {
    pub fn of(definition: &Object) -> Self {
        let metadata = definition.object(meta::META).unwrap_or_default();
        let ui = metadata.object("ui").unwrap_or_default();
        // The flat key is the older form.
        let page = ui.get("resourceUri").or(metadata.get("ui/resourceUri"));
        let visibility: Option<Vec<String>> = ui.decode("visibility");
        Self {
            has_page: page.as_ref().is_some_and(Json::is_string),
            is_for_pages_only: visibility.is_some_and(|to| !to.iter().any(|it| it == "model")),
        }
    }

    /// A client can act on either only if it finds the tool in its list.
    pub fn must_be_listed(self) -> bool {
        self.has_page || self.is_for_pages_only
    }
}
