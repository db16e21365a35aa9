//! Checks the regular expressions in schemas, whose dialect is ECMAScript's.

use std::collections::HashSet;

use regress::{Flags, Regex};

/// Compiling takes time in proportion to a pattern, so a longer one counts as invalid.
const MAX_BYTES: usize = 16 << 10;

pub fn is_valid(pattern: &str) -> bool {
    compiles(pattern, "") || compiles(pattern, "u")
}

/// Whether a client's validator can compile the pattern. It does so in Unicode mode, and may run
/// on an engine from before ES2025.
pub fn is_portable(pattern: &str) -> bool {
    compiles(pattern, "u") && !needs_es2025(pattern) && !repeats_a_boundary(pattern)
}

fn compiles(pattern: &str, flags: &str) -> bool {
    let flags = Flags {
        no_opt: true,
        ..flags.into()
    };
    pattern.len() <= MAX_BYTES && Regex::with_flags(pattern, flags).is_ok()
}

/// `regress` lets a quantifier follow `\b`, and JavaScript doesn't.
fn repeats_a_boundary(pattern: &str) -> bool {
    let unescaped = pattern.replace(r"\\", "");
    let mut escapes = unescaped.split('\\').skip(1);
    escapes.any(|escape| {
        escape
            .strip_prefix(['b', 'B'])
            .is_some_and(|rest| rest.starts_with(['*', '+', '?', '{']))
    })
}

/// Whether the pattern has a modifier, as in `(?i:a)`, or gives two groups one name.
fn needs_es2025(pattern: &str) -> bool {
    let unescaped = pattern.replace(r"\\", "").replace(r"\(", "");
    let mut names = HashSet::new();
    unescaped.split("(?").skip(1).any(|group| {
        let name = group
            .strip_prefix('<')
            .filter(|name| !name.starts_with(['=', '!']));
        match name.and_then(|name| name.split_once('>')) {
            Some((name, _)) => !names.insert(name),
            None => group.starts_with(['i', 'm', 's', '-']),
        }
    })
}
