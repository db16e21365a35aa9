//! Decides which paths a sandboxed process gets.
//!
//! Landlock can only allow, and a grant covers everything beneath a folder. So a folder with a
//! protected path in it is not granted itself. Each of its other entries is.

use std::fs;
use std::path::{Path, PathBuf};

use crate::config::Sandbox;

/// What programs need of the system. `/run`, `/var` and `/home` are left out, since sockets and
/// secrets are kept there.
const SYSTEM: [&str; 16] = [
    "/bin",
    "/etc",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt",
    "/proc",
    "/sbin",
    "/sys/devices/system/cpu",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
    "/usr",
    "/var/cache/fontconfig",
];
const DEVICES: [&str; 5] = [
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
];

/// A process that runs as root could read these.
const SYSTEM_SECRETS: [&str; 6] = [
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh",
    "/etc/ssl/private",
];

/// What no sandboxed process may reach.
#[derive(Default)]
pub struct Protected {
    /// The config, the state, the audit log and the files with secrets.
    pub paths: Vec<PathBuf>,
    /// A process gets only its own workspace in it.
    pub workspace_root: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum GrantError {
    #[error("{0:?} does not exist")]
    Missing(PathBuf),
    #[error(
        "{granted:?} would expose {exposed:?}, which sandboxes are kept from; grant something narrower, or move that"
    )]
    Exposes { granted: PathBuf, exposed: PathBuf },
}

pub struct Grants {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    protected: Vec<PathBuf>,
    workspace_root: Option<PathBuf>,
}

impl Grants {
    /// `scratch_root` holds every process's private folders.
    pub fn new(protected: &Protected, scratch_root: &Path) -> Self {
        let paths = protected
            .paths
            .iter()
            .map(PathBuf::as_path)
            .chain([scratch_root]);
        // A config that came through a pipe has a path, but is in no folder.
        let paths = paths.filter(|path| {
            !["/dev/fd", "/dev/stdin", "/proc"]
                .iter()
                .any(|pipe| path.starts_with(pipe))
        });
        Self {
            read: Vec::new(),
            write: Vec::new(),
            protected: paths.flat_map(real_places).collect(),
            workspace_root: protected.workspace_root.as_deref().map(resolve),
        }
    }

    pub fn allow_workspace(&mut self, workspace: &Path) -> Result<(), GrantError> {
        let workspace = resolve(workspace);
        // The root may itself be in the state folder.
        let is_around_root = |path: &&PathBuf| {
            self.workspace_root
                .as_ref()
                .is_some_and(|root| root.starts_with(path))
        };
        refuse_overlap(
            &workspace,
            self.protected.iter().filter(|path| !is_around_root(path)),
        )?;
        self.write.push(workspace);
        Ok(())
    }

    pub fn allow_working_folder(&mut self, cwd: &Path) -> Result<(), GrantError> {
        if self.is_writable(cwd) {
            return Ok(());
        }
        let cwd = resolve(cwd);
        refuse_overlap(&cwd, self.off_limits().filter(|path| cwd.starts_with(path)))?;
        if let Some(protected) = self.off_limits().find(|path| path.starts_with(&cwd)) {
            tracing::warn!(
                "a sandboxed server can't list {cwd:?} or add files to it, because it holds {protected:?}"
            );
        }
        let parts = self.around(&cwd, &[]);
        self.write.extend(parts);
        Ok(())
    }

    /// What the entry asks for is granted whole, or else the server doesn't start.
    pub fn allow_configured(&mut self, sandbox: &Sandbox) -> Result<(), GrantError> {
        let mut writable: Vec<_> = sandbox.write.iter().collect();
        // A folder comes before what is inside it.
        writable.sort();
        for path in writable {
            let granted = self.configured(path)?;
            self.write.extend(granted);
        }
        for path in &sandbox.read {
            let granted = self.configured(path)?;
            self.read.extend(granted);
        }
        Ok(())
    }

    fn configured(&self, path: &Path) -> Result<Option<PathBuf>, GrantError> {
        if self.is_writable(path) {
            return Ok(None);
        }
        let real = path
            .canonicalize()
            .map_err(|_| GrantError::Missing(path.into()))?;
        // A folder among the workspaces may be meant for sharing, but all of them can't be.
        let root = self
            .workspace_root
            .iter()
            .filter(|root| root.starts_with(&real));
        refuse_overlap(&real, self.protected.iter().chain(root))?;
        Ok(Some(real))
    }

    pub fn allow_system(&mut self) {
        self.write.extend(DEVICES.map(PathBuf::from));
        for path in SYSTEM {
            self.allow_reading(path.as_ref(), |path| vec![path.into()]);
        }
    }

    /// Grants as much as is not protected of the paths that `expand` makes of `path`.
    pub fn allow_reading(&mut self, path: &Path, expand: fn(&Path) -> Vec<PathBuf>) {
        if self.is_writable(path) {
            return;
        }
        for path in expand(path) {
            if let Ok(real) = path.canonicalize()
                && !self.is_writable(&path)
                && !self.read.iter().any(|granted| real.starts_with(granted))
            {
                let parts = self.around(&real, &SYSTEM_SECRETS);
                self.read.extend(parts);
            }
        }
    }

    /// Such a path needs no grant. It must get none either, since an earlier process could have put
    /// a link to anywhere in its place.
    fn is_writable(&self, path: &Path) -> bool {
        let is_in_granted =
            |folder: &Path| self.write.iter().any(|granted| folder.starts_with(granted));
        path.ancestors()
            .any(|folder| folder.canonicalize().is_ok_and(|real| is_in_granted(&real)))
    }

    fn off_limits(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.protected.iter().chain(&self.workspace_root)
    }

    /// The largest parts of `path` that have nothing protected in them.
    fn around(&self, path: &Path, also_protected: &[&str]) -> Vec<PathBuf> {
        let mut protected = self
            .off_limits()
            .map(PathBuf::as_path)
            .chain(also_protected.iter().map(Path::new));
        if protected
            .clone()
            .any(|protected| path.starts_with(protected))
        {
            return Vec::new();
        }
        if !protected.any(|protected| protected.starts_with(path)) {
            return vec![path.into()];
        }
        // A link is judged by where it leads, so it needs no grant of its own.
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let entries =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        entries
            .flat_map(|entry| self.around(&entry.path(), also_protected))
            .collect()
    }
}

fn refuse_overlap<'a>(
    granted: &Path,
    mut protected: impl Iterator<Item = &'a PathBuf>,
) -> Result<(), GrantError> {
    match protected.find(|path| path.starts_with(granted) || granted.starts_with(path)) {
        Some(exposed) => Err(GrantError::Exposes {
            granted: granted.into(),
            exposed: exposed.clone(),
        }),
        None => Ok(()),
    }
}

/// Where a path's last name is, and where its content is. They differ for a link.
fn real_places(path: &Path) -> [PathBuf; 2] {
    let name = match path.parent().zip(path.file_name()) {
        Some((folder, name)) => resolve(folder).join(name),
        None => resolve(path),
    };
    // Kubernetes keeps all the files of a volume in one such folder, the unused secrets too.
    let is_volume = |folder: &&Path| {
        folder
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b".."))
    };
    let content = resolve(path);
    [
        name,
        content
            .ancestors()
            .find(is_volume)
            .unwrap_or(&content)
            .into(),
    ]
}

/// Resolves the links in a path, which need not exist to its end.
fn resolve(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let resolved = path.ancestors().find_map(|start| {
        let rest = path.strip_prefix(start).ok()?;
        Some(
            start
                .canonicalize()
                .ok()?
                .components()
                .chain(rest.components())
                .collect(),
        )
    });
    resolved.unwrap_or(path)
}
