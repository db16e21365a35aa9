//! What an entry asks to have installed, and the folder that this goes in.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::PackageInputs;
use crate::config::{Install, Program};
use crate::install::recipe::Recipe;
use crate::install::{npm, uv};
use crate::platform::process::LaunchSpec;

const DIGEST_BYTES: usize = 8;

/// Settings with these words in their names don't decide what is installed.
const INCIDENTAL_SETTINGS: [&str; 10] = [
    "CACHE",
    "OFFLINE",
    "AUTH",
    "TOKEN",
    "PASSWORD",
    "USER_AGENT",
    "LOCAL_PREFIX",
    "GLOBAL_PREFIX",
    "NPM_VERSION",
    "LOGLEVEL",
];

/// `None` unless the command is a launcher's, and nothing that it installs depends on the caller.
pub fn recipe_of(program: &Program) -> Option<Recipe> {
    let fixed: Vec<_> = program.args.iter().map_while(|it| it.as_text()).collect();
    let recipe = match Path::new(program.command.as_text()?)
        .file_name()?
        .to_str()?
    {
        _ if program.install == Install::Off => None,
        "npx" => npm::parse_npx(&fixed),
        "npm" => npm::parse_npm(&fixed, program.args.len()),
        "uvx" => uv::parse_uvx(&fixed),
        "uv" => uv::parse_uv(&fixed),
        _ => None,
    }?;
    let mut varying = program.env.iter().filter(|it| it.1.as_text().is_none());
    let decides = |name: &str| name == "PATH" || recipe.is_setting(name.as_ref());
    (!varying.any(|(name, _)| decides(name))).then_some(recipe)
}

/// The same wherever the same would be installed, as in an image's build and in its container.
pub fn dir_name(recipe: &Recipe, launch: &LaunchSpec, inputs: &PackageInputs) -> String {
    let mut settings: BTreeMap<_, _> = (launch.env.iter())
        .filter(|(name, _)| recipe.is_setting(name))
        .map(|(name, it)| (name.to_string_lossy().to_uppercase(), it.to_string_lossy()))
        .filter(|(name, _)| !INCIDENTAL_SETTINGS.iter().any(|it| name.contains(it)))
        .collect();
    // Another home has other files of settings, which may name another registry.
    let own_home = std::env::var_os("HOME");
    let other_home = launch
        .variable("HOME")
        .filter(|it| Some(*it) != own_home.as_deref());
    settings.extend(other_home.map(|home| ("HOME".into(), home.to_string_lossy())));
    // What one profile's credentials have fetched is not another's to run.
    let profile = inputs.config.profile.as_ref();
    let identity = serde_json::json!([
        recipe.manager.variable_prefix(),
        Vec::from_iter(recipe.specs()),
        recipe.options,
        settings,
        inputs.program.sandbox.is_some(),
        profile.map(|it| (&it.name, &it.tenant)),
    ]);
    let words = recipe.name().split(|it: char| !it.is_ascii_alphanumeric());
    let label = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    let digest = Sha256::digest(identity.to_string());
    format!("{label:.48}-{}", hex::encode(&digest[..DIGEST_BYTES]))
}

pub fn is_dir_name(name: &OsStr) -> bool {
    let digest = name.to_str().and_then(|name| name.rsplit('-').next());
    digest.is_some_and(|it| hex::decode_to_slice(it, &mut [0; DIGEST_BYTES]).is_ok())
}
