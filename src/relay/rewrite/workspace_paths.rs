//! Finds the workspace's files that a tool's result mentions, and gives them the agent's paths.
//!
//! A word that doesn't start with the workspace's own path counts as a path only if it exists. So
//! everything here blocks on the file system.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use url::Url;
use walkdir::WalkDir;

use crate::platform::files;
use crate::wire::{Json, Object};

const MAX_FILES_WALKED: usize = 20_000;
const MAX_PATHS_TRIED: usize = 5_000;
const MAX_WORDS_IN_A_PATH: usize = 8;
const SKIPPED_FOLDERS: [&str; 2] = [".git", "node_modules"];

pub struct PathRewriter<'a> {
    folder: &'a Path,
    /// `folder` with its symlinks resolved.
    real_folder: PathBuf,
    mount_as: &'a str,
    call_began: SystemTime,
    /// The files that the call has changed, by name. A name that several files have maps to `None`.
    changed_files: OnceCell<HashMap<OsString, Option<PathBuf>>>,
    paths_tried: Cell<usize>,
}

impl<'a> PathRewriter<'a> {
    /// `None` if the workspace doesn't exist.
    pub fn new(folder: &'a Path, mount_as: &'a str, call_began: SystemTime) -> Option<Self> {
        Some(Self {
            folder,
            real_folder: folder.canonicalize().ok()?,
            mount_as,
            call_began,
            changed_files: OnceCell::new(),
            paths_tried: Cell::new(0),
        })
    }

    /// `None` if the content block stays as it is.
    pub fn rewrite_block(&self, block: Object) -> Option<Json> {
        let (key, rewritten) = match &*block.str("type")? {
            "text" => ("text", self.rewrite_text(&block.str("text")?)?),
            "resource_link" => ("uri", self.agent_path(&block.str("uri")?)?),
            _ => return None,
        };
        Some(block.with(key, rewritten.as_str()).to_json())
    }

    /// Rewrites every string in a value. `None` if the value stays as it is.
    pub fn rewrite_strings(&self, value: &Json) -> Option<Json> {
        value.splice_strings(|text| self.rewrite_text(text))
    }

    fn rewrite_text(&self, text: &str) -> Option<String> {
        let mut rewritten = String::new();
        let mut copied = 0;
        let mut position = 0;
        while let Some(offset) = text[position..].find(|letter| !ends_word(letter)) {
            let start = position + offset;
            let rest = &text[start..];
            position = start + rest.find(ends_word).unwrap_or(rest.len());
            if let Some((length, path)) = self.path_at_start(rest) {
                rewritten.extend([&text[copied..start], &path]);
                copied = start + length;
                position = position.max(copied);
            }
        }
        (copied > 0).then(|| rewritten + &text[copied..])
    }

    /// Returns the length and the agent's form of the longest path that `text` starts with.
    fn path_at_start(&self, text: &str) -> Option<(usize, String)> {
        // A path may have spaces, but only one that starts in the workspace is worth trying so.
        let starts_in = |folder: &Path| folder.to_str().is_some_and(|name| text.starts_with(name));
        let max_words = if starts_in(self.folder) || starts_in(&self.real_folder) {
            MAX_WORDS_IN_A_PATH
        } else {
            1
        };
        let word_ends = text.match_indices(ends_word).map(|(end, _)| end);
        let word_ends: Vec<usize> = word_ends.chain([text.len()]).take(max_words).collect();
        let candidates = word_ends
            .into_iter()
            .map(|end| text[..end].trim_end_matches(['.', ':', '!', '?']));
        let mut longest_first = candidates.clone().rev();
        let existing = longest_first.find_map(|path| Some((path.len(), self.agent_path(path)?)));
        existing.or_else(|| {
            let first_word = candidates.clone().next()?;
            Some((first_word.len(), self.with_agents_prefix(first_word)?))
        })
    }

    /// The agent's form of an absolute path or a `file:` URL in the workspace, judged by its text.
    /// An error or a move names a path that doesn't exist.
    fn with_agents_prefix(&self, word: &str) -> Option<String> {
        let path = word.strip_prefix("file://").unwrap_or(word);
        let scheme = &word[..word.len() - path.len()];
        let mut folders = [self.folder, &self.real_folder].into_iter();
        let rest = folders.find_map(|folder| path.strip_prefix(folder.to_str()?))?;
        stays_inside(rest).then(|| format!("{scheme}{}{rest}", self.mount_as))
    }

    /// The agent's form of a path, a `file:` URL or a bare name, if that is in the workspace.
    fn agent_path(&self, word: &str) -> Option<String> {
        if word.starts_with("file://") {
            let path = Url::parse(word).ok()?.to_file_path().ok()?;
            let agent_path = self.existing(&path, Path::exists)?;
            return Url::from_file_path(agent_path).ok().map(String::from);
        }
        if word.starts_with('/') {
            return self.existing(Path::new(word), Path::exists);
        }
        // A relative path is taken only for a file, since `./` and `src/` mean many things.
        if word.contains('/') {
            return self.existing(&self.folder.join(word), Path::is_file);
        }
        // Any word could be a file's name by chance, so it must be one that the call has changed.
        let changed_files = self.changed_files.get_or_init(|| self.find_changed_files());
        self.existing(
            changed_files.get(OsStr::new(word))?.as_ref()?,
            Path::is_file,
        )
    }

    fn existing(&self, path: &Path, is_wanted: fn(&Path) -> bool) -> Option<String> {
        if self.paths_tried.get() >= MAX_PATHS_TRIED {
            return None;
        }
        self.paths_tried.update(|count| count + 1);
        let real_path = path.canonicalize().ok().filter(|path| is_wanted(path))?;
        let relative = real_path.strip_prefix(&self.real_folder).ok()?.to_str()?;
        let mut agent_path = [self.mount_as, relative].join("/");
        if relative.is_empty() {
            agent_path.pop();
        }
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            agent_path.push('/');
        }
        Some(agent_path)
    }

    /// The result is empty if the workspace is too large to tell which names are unique.
    fn find_changed_files(&self) -> HashMap<OsString, Option<PathBuf>> {
        let entries = WalkDir::new(&self.real_folder)
            .into_iter()
            .filter_entry(|entry| {
                SKIPPED_FOLDERS
                    .iter()
                    .all(|name| entry.file_name() != *name)
            });
        let mut changed = HashMap::new();
        for (count, entry) in entries.flatten().enumerate() {
            if count == MAX_FILES_WALKED {
                return HashMap::new();
            }
            if entry.file_type().is_file()
                && let Ok(metadata) = entry.metadata()
                && files::changed_at(&metadata) >= Some(self.call_began)
            {
                changed
                    .entry(entry.file_name().into())
                    .and_modify(|path| *path = None)
                    .or_insert(Some(entry.into_path()));
            }
        }
        changed
    }
}

fn ends_word(letter: char) -> bool {
    letter.is_whitespace() || "\"'`<>()[]{},;|*=".contains(letter)
}

/// Whether a folder's path with `rest` after it is still in that folder.
pub fn stays_inside(rest: &str) -> bool {
    if !rest.is_empty() && !rest.starts_with('/') {
        return false;
    }
    let mut depth = 0;
    for component in Path::new(rest).components() {
        match component {
            Component::ParentDir if depth == 0 => return false,
            Component::ParentDir => depth -= 1,
            Component::Normal(_) => depth += 1,
            _ => {}
        }
    }
    true
}
