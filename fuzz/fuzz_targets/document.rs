//! An edit of a client's file, in JSON or TOML, is refused or gives a file that can be edited again.

#![no_main]

use mcp_sidecar_fuzz::config::Keys;
use mcp_sidecar_fuzz::document::{self, KeyChange};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let location = ["mcpServers", "a"].map(String::from);
    let keys = Keys::from_iter([
        ("command".into(), "new \"one\"".into()),
        ("args".into(), vec!["--", "a"].into()),
    ]);
    let change = |set| KeyChange {
        location: location.to_vec(),
        remove: vec!["url".into()],
        set,
    };
    for is_toml in [false, true] {
        document::edit(text, is_toml, &change(None));
        if let Some(edited) = document::edit(text, is_toml, &change(Some(keys.clone()))) {
            assert!(document::edit(&edited, is_toml, &change(None)).is_some());
        }
    }
});
