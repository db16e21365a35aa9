//! The `sidecar.workspaces` section, and which folder each scope gets.

use std::ffi::OsStr;
use std::path::{Component, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::InvalidValue;
use super::read::node::Node;
use super::read::reader::{Context, Keys, Section, Setting};
use super::read::values::setting;
use crate::caller::Users;

/// What the name of a tenant's folder starts with. No encoded name of a user does.
const TENANT_MARK: char = '@';
const MAX_FOLDER_NAME_BYTES: usize = 255;

/// Where the folders of users and threads are, and the path by which an agent sees its folder.
pub struct Workspaces {
    pub layout: WorkspaceLayout,
    pub mount_as: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct WorkspaceLayout {
    pub root: PathBuf,
    path: Segments,
    /// The folder in each workspace in which its servers run. Empty for the workspace itself.
    pub cwd: PathBuf,
}

/// The value of `workspaces.path`.
#[derive(Clone, PartialEq)]
struct Segments(Vec<Segment>);

#[derive(Clone, PartialEq)]
enum Segment {
    User,
    Thread,
    Fixed(String),
}

impl Section for Workspaces {
    fn read(keys: &mut Keys) -> Self {
        let root = keys
            .require("root", "The folder that holds all workspaces.")
            .unwrap_or_default();
        let path = keys
            .get("path", "A workspace's place in the root, or in <root>/@<tenant>. Default: {user}/{thread}.")
            .unwrap_or(Segments(vec![Segment::User, Segment::Thread]));
        let cwd: PathBuf = keys
            .get::<String>("cwd", "A folder in each workspace, in which its servers run. Default: the workspace itself.")
            .unwrap_or_default()
            .into();
        if !cwd
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            keys.error(
                "cwd",
                "`cwd` must be a folder inside the workspace, such as \"work\"",
            );
        }
        let mount_as: Option<String> =
            keys.get("mountAs", "The path by which the agent sees its workspace.");
        let mount_as = mount_as.map(|path| path.trim_end_matches('/').to_owned());
        if mount_as.as_ref().is_some_and(|path| !path.starts_with('/')) {
            keys.error(
                "mountAs",
                "`mountAs` must be an absolute path, such as \"/mnt/data\"",
            );
        }
        Self {
            layout: WorkspaceLayout { root, path, cwd },
            mount_as,
        }
    }
}

setting!(Segments, {"type": "string", "examples": ["{user}/threads/{thread}/workspace"]}, |node, context| {
    Segments::parse(&String::read(node, context)?)
});

impl Segments {
    /// A placeholder must be a whole folder name. In `{user}-{thread}`, two scopes could get the
    /// same folder.
    fn parse(path: &str) -> Result<Self, InvalidValue> {
        let parse_segment = |name: &str| match name {
            "{user}" => Ok(Segment::User),
            "{thread}" => Ok(Segment::Thread),
            "" | "." | ".." => {
                Err("expected a path inside the root, such as \"{user}/threads/{thread}\"")
            }
            _ if name.contains(['{', '}']) => {
                Err("the placeholders are {user} and {thread}, each as a whole folder name")
            }
            _ if name.starts_with(TENANT_MARK) => {
                Err("names that start with @ are kept for tenants")
            }
            _ => Ok(Segment::Fixed(name.into())),
        };
        let names = path.trim_end_matches('/').split('/');
        let segments: Vec<Segment> = names.map(parse_segment).collect::<Result<_, _>>()?;
        if !segments.contains(&Segment::User) {
            return Err("it needs {user}, or all users would share a workspace".into());
        }
        Ok(Self(segments))
    }
}

impl WorkspaceLayout {
    /// A scope's workspace, which need not exist yet.
    pub fn folder(&self, tenant: Option<&str>, user: &str, thread: &str) -> PathBuf {
        let mut folder = self.tenants_folder(tenant);
        for segment in &self.path.0 {
            match segment {
                Segment::User => folder.push(folder_name(user, MAX_FOLDER_NAME_BYTES)),
                Segment::Thread => folder.push(folder_name(thread, MAX_FOLDER_NAME_BYTES)),
                Segment::Fixed(name) => folder.push(name),
            }
        }
        folder
    }

    fn tenants_folder(&self, tenant: Option<&str>) -> PathBuf {
        let Some(tenant) = tenant else {
            return self.root.clone();
        };
        let name = folder_name(tenant, MAX_FOLDER_NAME_BYTES - TENANT_MARK.len_utf8());
        self.root.join(format!("{TENANT_MARK}{name}"))
    }

    /// The way to all that belongs to these users: a folder, and the name at each level below it.
    /// `None` stands for any thread's.
    pub fn way_to(&self, users: &Users) -> (PathBuf, Vec<Option<String>>) {
        let owner = match users {
            Users::One(owner) => owner,
            Users::OfTenant(tenant) => return (self.tenants_folder(Some(tenant)), Vec::new()),
        };
        let above = self.path.0.iter().take_while(|it| **it != Segment::User);
        let names = above.map(|segment| match segment {
            Segment::Fixed(name) => Some(name.clone()),
            Segment::User | Segment::Thread => None,
        });
        let own = Some(folder_name(&owner.user, MAX_FOLDER_NAME_BYTES));
        let start = self.tenants_folder(owner.tenant.as_deref());
        (start, names.chain([own]).collect())
    }

    pub fn is_a_tenants(name: &OsStr) -> bool {
        name.to_string_lossy().starts_with(TENANT_MARK)
    }
}

/// Encodes a name as a folder name. The encoding is part of the stored format: a change would cut
/// users off from their folders.
fn folder_name(name: &str, max_length: usize) -> String {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    const KEPT_LENGTH: usize = 64;
    let encoded = utf8_percent_encode(name, ENCODED).to_string();
    if encoded.len() <= max_length {
        return encoded;
    }
    // No encoded name contains `~`, so a shortened name can't collide with one.
    let hash = hex::encode(Sha256::digest(name));
    format!("{}~{hash}", &encoded[..KEPT_LENGTH])
}
