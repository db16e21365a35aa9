//! Any file, as JSON or as TOML, loads or gets an error that starts with its place.

#![no_main]

use mcp_sidecar_fuzz::config::{Config, Sources};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // `${file:…}` and `envFile` could name a device, and reading one could block.
    if data
        .windows(4)
        .any(|word| word.eq_ignore_ascii_case(b"dev/"))
    {
        return;
    }
    for name in ["c.json", "c.toml"] {
        let reports = match Config::parse(name.as_ref(), data, &mut Sources::default()) {
            Ok(config) => [config.errors, config.warnings].concat(),
            Err(error) => vec![error.to_string()],
        };
        assert!(reports.iter().all(|report| report.starts_with(name)));
    }
});
