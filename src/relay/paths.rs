//! `mountAs`: translates between the paths of a workspace and the path by which the agent sees it.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use percent_encoding::percent_decode_str;
use url::Url;

use super::job::RequestContext;
use crate::catalog::Server;
use crate::wire::{Json, Object};

const MAX_WALKED: usize = 20_000;
const MAX_PATHS_TRIED: usize = 5_000;
const MAX_WORDS_IN_A_PATH: usize = 8;
/// File times come from a clock that ticks every 10 ms at worst.
const CLOCK_LAG: Duration = Duration::from_millis(12);

pub(super) struct Mount {
    folder: PathBuf,
    mount_as: String,
    began: SystemTime,
}

impl Mount {
    /// `None` without `mountAs`, and for a server that has no workspace.
    pub fn new(job: &RequestContext, server: &Server) -> Option<Self> {
        Some(Self {
            mount_as: job
                .relay
                .catalog
                .settings()
                .workspaces
                .as_ref()?
                .mount_as
                .clone()?,
            folder: server.upstream()?.workspace_of(&job.caller.id)?,
            began: SystemTime::now() - CLOCK_LAG,
        })
    }

    pub fn inward(&self, params: &mut Object) {
        if let Some(arguments) = params
            .get("arguments")
            .and_then(|it| it.splice_strings(|text| self.real(text)))
        {
            params.set("arguments", arguments);
        }
    }

    /// What a path or `file:` URL stands for, if it stays under `mountAs`. Only its start changes.
    pub fn real(&self, text: &str) -> Option<String> {
        if text.starts_with("file://") {
            let rest = text.strip_prefix(Url::from_file_path(&self.mount_as).ok()?.as_str())?;
            let folder = Url::from_file_path(&self.folder).ok()?;
            return stays_inside(&percent_decode_str(rest).decode_utf8_lossy())
                .then(|| format!("{folder}{rest}"));
        }
        let rest = text.strip_prefix(&self.mount_as)?;
        stays_inside(rest).then(|| format!("{}{rest}", self.folder.display()))
    }

    pub async fn outward(self, result: &mut Object) {
        let has_paths = |content: &Json| {
            content.text().contains("\"text\"") || content.text().contains("\"resource_link\"")
        };
        let Some(content) = result.get("content").filter(has_paths) else {
            return;
        };
        let translate = move || {
            let root = self.folder.canonicalize().ok()?;
            let finder = Finder {
                mount: &self,
                root,
                changed: OnceCell::new(),
                tries: Cell::new(0),
            };
            content.splice_elements(|block| finder.block(block.object()?))
        };
        if let Ok(Some(content)) = tokio::task::spawn_blocking(translate).await {
            result.set("content", content);
        }
    }
}

/// Whether a folder's path with `rest` after it is still in that folder.
fn stays_inside(rest: &str) -> bool {
    let step = |depth: usize, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    };
    (rest.is_empty() || rest.starts_with('/'))
        && Path::new(rest).components().try_fold(0, step).is_some()
}

/// Blocks on the file system.
struct Finder<'a> {
    mount: &'a Mount,
    /// The workspace with its symlinks resolved.
    root: PathBuf,
    /// The files that the call changed, by name. `None` for a name that several have.
    changed: OnceCell<HashMap<OsString, Option<PathBuf>>>,
    tries: Cell<usize>,
}

impl Finder<'_> {
    fn block(&self, block: Object) -> Option<Json> {
        let (key, shown) = match &*block.str("type")? {
            "text" => ("text", self.text(&block.str("text")?)?),
            "resource_link" => ("uri", self.path(&block.str("uri")?)?),
            _ => return None,
        };
        Some(block.with(key, shown.as_str()).to_json())
    }

    fn text(&self, text: &str) -> Option<String> {
        let ends_word =
            |letter: char| letter.is_whitespace() || "\"'`<>()[]{},;|*=".contains(letter);
        let (mut shown, mut copied, mut at) = (String::new(), 0, 0);
        while let Some(offset) = text[at..].find(|letter| !ends_word(letter)) {
            let (start, rest) = (at + offset, &text[at + offset..]);
            // Only a path that starts in the workspace is worth trying with the words after it.
            let is_inside = [&self.mount.folder, &self.root]
                .iter()
                .any(|root| root.to_str().is_some_and(|it| rest.starts_with(it)));
            let ends = rest
                .match_indices(ends_word)
                .map(|(end, _)| end)
                .chain([rest.len()]);
            let ends: Vec<usize> = ends
                .take(if is_inside { MAX_WORDS_IN_A_PATH } else { 1 })
                .collect();
            let mut words = ends
                .iter()
                .rev()
                .map(|&end| rest[..end].trim_end_matches(['.', ':', '!', '?']));
            at = start + ends[0];
            if let Some((word, path)) = words.find_map(|word| Some((word, self.path(word)?))) {
                shown.extend([&text[copied..start], &path]);
                copied = start + word.len();
                at = at.max(copied);
            }
        }
        (copied > 0).then(|| shown + &text[copied..])
    }

    /// A path, `file:` URL or bare name as the agent sees it, if it names a file in the workspace.
    fn path(&self, word: &str) -> Option<String> {
        if word.starts_with("file://") {
            let shown = self.existing(&Url::parse(word).ok()?.to_file_path().ok()?)?;
            return Url::from_file_path(shown).ok().map(String::from);
        }
        if word.contains('/') {
            self.existing(&self.mount.folder.join(word))
        } else {
            self.existing(
                self.changed
                    .get_or_init(|| self.walk())
                    .get(std::ffi::OsStr::new(word))?
                    .as_ref()?,
            )
        }
    }

    fn existing(&self, path: &Path) -> Option<String> {
        let may_try = self.tries.replace(self.tries.get() + 1) < MAX_PATHS_TRIED;
        let real = may_try
            .then(|| path.canonicalize().ok())?
            .filter(|real| real.is_file())?;
        Some(format!(
            "{}/{}",
            self.mount.mount_as,
            real.strip_prefix(&self.root).ok()?.to_str()?
        ))
    }

    /// Empty if the workspace is too large to tell which names are unique.
    fn walk(&self) -> HashMap<OsString, Option<PathBuf>> {
        let since = self
            .mount
            .began
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let since = (since.as_secs() as i64, i64::from(since.subsec_nanos()));
        let is_worth_it = |entry: &walkdir::DirEntry| {
            entry.file_name() != ".git" && entry.file_name() != "node_modules"
        };
        let mut entries = walkdir::WalkDir::new(&self.root)
            .into_iter()
            .filter_entry(is_worth_it)
            .flatten();
        let mut changed = HashMap::new();
        for entry in entries
            .by_ref()
            .take(MAX_WALKED)
            .filter(|entry| entry.file_type().is_file())
        {
            // The status time also moves for a file that was renamed, or copied with its old times.
            if entry
                .metadata()
                .is_ok_and(|it| (it.ctime(), it.ctime_nsec()) >= since)
            {
                changed
                    .entry(entry.file_name().into())
                    .and_modify(|path| *path = None)
                    .or_insert(Some(entry.into_path()));
            }
        }
        if entries.next().is_some() {
            HashMap::new()
        } else {
            changed
        }
    }
}
