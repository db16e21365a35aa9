//! Replaces one folder by another at the start of an absolute path. This goes by the text alone.

use std::path::{Component, Path};

use memchr::memmem;
use percent_encoding::percent_decode_str;
use url::Url;

const FILE_SCHEME: &str = "file://";

/// How much of what follows a folder in a text is looked at. No path is longer.
pub const MAX_PATH_BYTES: usize = 4096;

/// A folder and its replacement, both as paths or both as `file:` URLs.
pub struct Prefix {
    from: String,
    to: String,
}

impl Prefix {
    pub fn as_url_and_path(from: &Path, to: &Path) -> impl Iterator<Item = Self> + use<> {
        let url = |path: &Path| Url::from_file_path(path).ok().map(String::from);
        let text = |path: &Path| path.to_str().map(String::from);
        [url(from).zip(url(to)), text(from).zip(text(to))]
            .into_iter()
            .flatten()
            .map(|(from, to)| Self { from, to })
    }

    fn replace_in_path(&self, value: &str) -> Option<String> {
        let rest = value.strip_prefix(&self.from)?;
        let has_second_path = [" /", ":/", ",/", ";/"].iter().any(|it| rest.contains(it));
        let is_one_path = !has_second_path && !rest.contains(char::is_control);
        (is_one_path && self.stays_inside(rest)).then(|| format!("{}{rest}", self.to))
    }

    /// Whether the folder, found in a text between `before` and `after`, starts a path there.
    fn starts_path(&self, before: &str, after: &str) -> bool {
        // In JSON that a server returns as text, `\n` is no part of a name.
        let follows_escape = ["\\n", "\\r", "\\t"].iter().any(|it| before.ends_with(it));
        if before.ends_with(is_in_name) && !follows_escape {
            return false;
        }
        let after = &after[..after.floor_char_boundary(MAX_PATH_BYTES)];
        let mut words = after.split(|letter| letter != '/' && !is_in_name(letter));
        let rest = words.next().unwrap_or_default();
        let is_end_of_sentence = rest.bytes().all(|byte| byte == b'.');
        is_end_of_sentence || self.stays_inside(rest)
    }

    /// Whether the folder with `rest` after it is still in the folder.
    fn stays_inside(&self, rest: &str) -> bool {
        let rest = match self.from.starts_with(FILE_SCHEME) {
            true => percent_decode_str(rest).decode_utf8_lossy(),
            false => rest.into(),
        };
        let mut components = Path::new(&*rest).components();
        let depth = components.try_fold(0_usize, |depth, component| match component {
            Component::ParentDir => depth.checked_sub(1),
            Component::Normal(_) => Some(depth + 1),
            _ => Some(depth),
        });
        (rest.is_empty() || rest.starts_with('/')) && depth.is_some()
    }
}

/// `None` unless `value` is wholly one path in one of the folders.
pub fn replace_in_path(prefixes: &[Prefix], value: &str) -> Option<String> {
    prefixes.iter().find_map(|it| it.replace_in_path(value))
}

/// Replaces the folders wherever one starts a path in `text`. `None` if none does.
pub fn replace_in_text(prefixes: &[Prefix], text: &str) -> Option<String> {
    let mut matches = Vec::new();
    for prefix in prefixes.iter().filter(|it| it.from.len() <= text.len()) {
        let starts = memmem::find_iter(text.as_bytes(), &prefix.from);
        matches.extend(starts.map(|start| (start, prefix)));
    }
    matches.sort_by_key(|(start, _)| *start);

    let mut rewritten = String::new();
    let mut copied = 0;
    for (start, prefix) in matches {
        let end = start + prefix.from.len();
        if start >= copied && prefix.starts_path(&text[..start], &text[end..]) {
            rewritten.extend([&text[copied..start], &prefix.to]);
            copied = end;
        }
    }
    (copied > 0).then(|| rewritten + &text[copied..])
}

/// Other scripts don't count, since many put no space between a word and a path.
fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-~%@+".contains(letter)
}

#[cfg(test)]
mod tests {
    use super::{Prefix, replace_in_path, replace_in_text};

    fn prefixes(from: &str, to: &str) -> Vec<Prefix> {
        Prefix::as_url_and_path(from.as_ref(), to.as_ref()).collect()
    }

    #[test]
    fn a_text_changes_only_where_the_folder_starts_a_path() {
        let prefixes = prefixes("/srv/a%20b", "/mnt");
        for (text, expected) in [
            ("in /srv/a%20b.", "in /mnt."),
            ("'/srv/a%20b/x y' /srv/a%20b/", "'/mnt/x y' /mnt/"),
            (r#""x\n/srv/a%20b/y""#, r#""x\n/mnt/y""#),
            ("已保存到/srv/a%20b/图", "已保存到/mnt/图"),
            ("file:///srv/a%2520b/x%20y", "file:///mnt/x%20y"),
        ] {
            assert_eq!(replace_in_text(&prefixes, text).unwrap(), expected);
        }
        for text in [
            "./srv/a%20b/x",
            "/backup/srv/a%20b/x",
            "https://host/srv/a%20b",
            "/srv/a%20b2/x",
            "/srv/a%20b.bak",
            "/srv/a%20b/../x",
        ] {
            assert_eq!(replace_in_text(&prefixes, text), None, "{text}");
        }
    }

    #[test]
    fn a_value_changes_only_if_it_is_one_path_in_the_folder() {
        let prefixes = prefixes("/mnt", "/srv/a b");
        let replace = |value| replace_in_path(&prefixes, value);
        assert_eq!(replace("/mnt/x y/../z").unwrap(), "/srv/a b/x y/../z");
        assert_eq!(replace("file:///mnt/x?y").unwrap(), "file:///srv/a%20b/x?y");
        for value in [
            "/mnt/build\n*.log",
            "/mnt/a /mnt/b",
            "/mnt/bin:/bin",
            "see /mnt/x",
            "/mnt2",
            "/mnt/../x",
            "file:///mnt/%2e%2e/x",
        ] {
            assert_eq!(replace(value), None, "{value}");
        }
    }
}
