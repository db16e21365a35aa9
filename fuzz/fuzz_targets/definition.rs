//! What is made of a listed definition is valid JSON that needs no more mending, and any text can be
//! split into terms.

#![no_main]

use mcp_sidecar_fuzz::wire::{Json, ListKind};
use mcp_sidecar_fuzz::{definition, words};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(words::terms(text).count() <= 40 * text.len());
    let Ok(listed) = Json::parse(text.to_owned()) else {
        return;
    };
    for kind in ListKind::ALL {
        let Ok(checked) = definition::check(kind, &listed) else {
            continue;
        };
        let is_whole = checked.definition == listed.clone().without_lone_surrogates();
        assert_eq!(checked.removed.is_empty(), is_whole);
        let mended = Json::parse(checked.definition.text().to_owned()).expect("it is still JSON");
        let again = definition::check(kind, &mended).expect("it is still a definition");
        assert_eq!(again.removed, [""; 0]);
    }
});
