//! File permissions, file times, lock files and the limit on open files.

use std::ffi::OsString;
use std::fs::{DirBuilder, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{self, Mode, OFlags};
use rustix::process::{self, Resource, Rlimit};
use rustix::time::{ClockId, clock_gettime};

const PRIVATE_FILE: u32 = 0o600;
const PUBLIC_FILE: u32 = 0o644;
const PRIVATE_FOLDER: u32 = 0o700;
const MAX_SHEBANG_BYTES: u64 = 256;

/// Creates a folder and its missing parents, for their owner alone.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE_FOLDER)
        .create(path)
}

/// Removes a folder with all that is in it, and follows no link. Folders that have been made
/// read-only, as Go's module cache is, go too.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    if std::fs::remove_dir_all(path).is_ok() || !path.try_exists()? {
        return Ok(());
    }
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        if folder.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            let _ = std::fs::set_permissions(&folder, Permissions::from_mode(PRIVATE_FOLDER));
            let entries = folder.read_dir().into_iter().flatten().flatten();
            folders.extend(entries.map(|entry| entry.path()));
        }
    }
    std::fs::remove_dir_all(path)
}

/// How full a file system is.
#[derive(Clone, Copy)]
pub struct VolumeUse {
    /// The larger of the used shares of its bytes and of its inodes.
    pub ratio: f64,
    pub free_bytes: u64,
}

/// Of the volume that a folder is on, or would be made on.
pub fn volume_use(folder: &Path) -> Option<VolumeUse> {
    let volume = folder.ancestors().find_map(|it| fs::statvfs(it).ok())?;
    // As in `df`, what is reserved for root is neither used nor available.
    let ratio = |all: u64, free: u64, available: u64| {
        let used = all.saturating_sub(free) as f64;
        used / (used + available as f64).max(1.0)
    };
    let of_bytes = ratio(volume.f_blocks, volume.f_bfree, volume.f_bavail);
    Some(VolumeUse {
        ratio: of_bytes.max(ratio(volume.f_files, volume.f_ffree, volume.f_favail)),
        free_bytes: volume.f_bavail.saturating_mul(volume.f_frsize),
    })
}

/// Opens a file, and creates it for its owner alone if it is missing.
pub fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .mode(PRIVATE_FILE)
        .open(path)
}

/// Replaces a file in one step, with one that is for its owner alone.
pub fn replace_private(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with_mode(path, content, Permissions::from_mode(PRIVATE_FILE), None)
}

/// Replaces a file in one step, with one that anyone who reaches its folder can read.
pub fn replace_public(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with_mode(path, content, Permissions::from_mode(PUBLIC_FILE), None)
}

/// Replaces a file in one step, and keeps its permissions and its owner.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let before = path.metadata()?;
    replace_with_mode(
        path,
        content,
        before.permissions(),
        Some((before.uid(), before.gid())),
    )
}

/// Whether the folder that really holds this file lets it be replaced.
pub fn can_replace(path: &Path) -> bool {
    let path = real_path(path);
    fs::access(path.parent().unwrap_or(&path), fs::Access::WRITE_OK).is_ok()
}

/// If `path` is a link, it stays one, and the file that it leads to is replaced.
fn replace_with_mode(
    path: &Path,
    content: &[u8],
    permissions: Permissions,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let path = real_path(path);
    let mut staged = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    staged.write_all(content)?;
    let file = staged.as_file();
    if let Some((user, group)) = owner {
        let _ = std::os::unix::fs::fchown(file, Some(user), Some(group));
    }
    file.set_permissions(permissions)?;
    file.sync_all()?;
    staged.persist(&path)?;
    Ok(())
}

/// Takes every permission on a file away from all but its owner.
pub fn make_private(path: &Path) -> io::Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(PRIVATE_FILE))
}

/// Whether a file belongs to the user that the proxy runs as.
pub fn is_own(metadata: &Metadata) -> bool {
    metadata.uid() == process::geteuid().as_raw()
}

/// Opens a log file like [`open_private`], but fails on a named pipe that nobody reads instead of
/// waiting for a reader.
pub fn open_to_append(path: &Path) -> io::Result<File> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    // Writes may block again, now that it is open.
    fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

/// Opens a regular file to read it. This doesn't wait if a named pipe has just taken its place.
pub fn open_regular(path: &Path) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = path
        .is_file()
        .then(|| fs::open(path, flags, Mode::empty()))?;
    file.ok().map(File::from)
}

/// What follows the `#!` on a script's first line.
pub fn shebang(script: &Path) -> Option<String> {
    let mut start = Vec::new();
    let file = open_regular(script)?;
    file.take(MAX_SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let text = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    text.lines().next().map(String::from)
}

/// Whether an open file no longer has a name.
pub fn is_removed(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.nlink() == 0)
}

pub fn has_other_names(metadata: &Metadata) -> bool {
    metadata.nlink() > 1
}

/// A lock that holds across processes. Its file is removed when it is dropped.
pub struct LockFile {
    path: PathBuf,
    _file: File,
}

impl LockFile {
    /// `None` if someone else has the lock.
    pub fn try_acquire(path: &Path) -> io::Result<Option<Self>> {
        let file = open_private(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // The last holder may have removed the file since it was opened, and then it locks nothing.
        if is_removed(&file)? {
            return Ok(None);
        }
        Ok(Some(Self {
            path: path.into(),
            _file: file,
        }))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// When a file was last written, renamed or copied. Unlike its modification time, this can't be
/// carried over from another file.
pub fn changed_at(metadata: &Metadata) -> Option<SystemTime> {
    let seconds = metadata.ctime().try_into().ok()?;
    let nanoseconds = metadata.ctime_nsec().try_into().ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds))
}

/// Tells a file from the others on its volume.
pub fn inode(metadata: &Metadata) -> u64 {
    metadata.ino()
}

/// The time by the clock that [`changed_at`] goes by. On Linux it lags by up to one tick.
pub fn now() -> SystemTime {
    #[cfg(target_os = "linux")]
    let clock = ClockId::RealtimeCoarse;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::Realtime;
    SystemTime::UNIX_EPOCH + Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// Raises the soft limit on open files towards `wanted`, and returns the limit then in force.
pub fn raise_descriptor_limit(wanted: u64) -> u64 {
    let ceiling = descriptor_ceiling().unwrap_or(u64::MAX);
    let (limit, wanted) = (process::getrlimit(Resource::Nofile), wanted.min(ceiling));
    if limit.current.is_some_and(|current| current < wanted) {
        let current = Some(limit.maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    let current = process::getrlimit(Resource::Nofile).current;
    current.map_or(ceiling, |current| current.min(ceiling))
}

/// macOS allows a process no more than this, even where its own limit says so.
#[cfg(target_os = "macos")]
fn descriptor_ceiling() -> Option<u64> {
    use sysctl::Sysctl;

    let setting = sysctl::Ctl::new("kern.maxfilesperproc").ok()?;
    setting.value_string().ok()?.parse().ok()
}

#[cfg(not(target_os = "macos"))]
fn descriptor_ceiling() -> Option<u64> {
    None
}

/// The path with its links resolved, or as it is if there is nothing there.
pub fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// False if a volume that ignores letter case has this file under another spelling.
pub fn is_spelled_as_on_disk(path: &Path) -> io::Result<bool> {
    let Some((folder, name)) = path.parent().zip(path.file_name()) else {
        return Ok(true);
    };
    // Reading a large folder is slow, and needless unless another spelling is found in it too.
    let spellings = [name.to_ascii_uppercase(), name.to_ascii_lowercase()];
    let is_found = |spelling: &OsString| spelling != name && folder.join(spelling).exists();
    if !spellings.iter().any(is_found) {
        return Ok(true);
    }
    let mut entries = std::fs::read_dir(folder)?.flatten();
    Ok(entries.any(|entry| entry.file_name() == name))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::thread::{self, CapabilitySet};

    use super::*;

    #[test]
    fn a_tree_with_read_only_folders_is_removed_but_not_what_it_links_to() {
        // Root could remove it anyway. Capabilities belong to the thread.
        let mut capabilities = thread::capabilities(None).unwrap();
        capabilities.effective = CapabilitySet::empty();
        thread::set_capabilities(None, capabilities).unwrap();

        let temp = tempfile::tempdir().unwrap();
        let [tree, inner, outside] = ["tree", "tree/a/b", "outside"].map(|it| temp.path().join(it));
        for folder in [&inner, &outside] {
            std::fs::create_dir_all(folder).unwrap();
        }
        std::os::unix::fs::symlink(&outside, inner.join("link")).unwrap();
        for (folder, mode) in [(&outside, 0o555), (&inner, 0o555), (&tree.join("a"), 0)] {
            std::fs::set_permissions(folder, Permissions::from_mode(mode)).unwrap();
        }
        remove_tree(&tree).unwrap();
        assert!(!tree.exists());
        assert_eq!(outside.metadata().unwrap().mode() & 0o777, 0o555);
    }
}
