//! Any command line of `npx`, `npm`, `uvx` or `uv` is refused, or gives a recipe that names a package
//! and passes no flag to the installer as one.

#![no_main]

use mcp_sidecar_fuzz::install::{npm, parts, uv};

libfuzzer_sys::fuzz_target!(|line: &str| {
    let args: Vec<&str> = line.split(' ').collect();
    let recipes = [
        npm::parse_npx(&args),
        npm::parse_npm(&args, args.len()),
        uv::parse_uvx(&args),
        uv::parse_uv(&args),
    ];
    for recipe in recipes.iter().flatten() {
        let (own_words, specs) = parts(recipe);
        assert!(own_words <= args.len() && !recipe.name().is_empty());
        assert!(specs.iter().all(|spec| !spec.starts_with('-')));
    }
});
