//! The memory limit of the container or service that the proxy runs in. All of this blocks.

use std::fs;
use std::path::{Path, PathBuf};

use super::usage::number_in;

/// Version 1 has no word for no limit, and gives a number near the largest instead.
const UNLIMITED: u64 = 1 << 60;

/// The names that one version of cgroups uses.
struct Version {
    mount: &'static str,
    /// What the line of its hierarchy in `/proc/self/cgroup` lists.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    inactive_files: &'static str,
    active_files: &'static str,
}

const VERSIONS: [Version; 2] = [
    Version {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        inactive_files: "inactive_file",
        active_files: "active_file",
    },
    Version {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        inactive_files: "total_inactive_file",
        active_files: "total_active_file",
    },
];

/// A cgroup that has a memory limit.
pub struct Cgroup {
    folder: PathBuf,
    version: &'static Version,
}

#[derive(Debug, PartialEq)]
pub struct CgroupMemory {
    pub limit: u64,
    /// The usage less inactive file pages, which Kubernetes calls the working set.
    pub used: u64,
    /// The part of that which is cached files, and which the kernel would drop before it kills.
    pub reclaimable: u64,
}

impl Cgroup {
    /// The tightest of this process's cgroup and those above it.
    pub fn own() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Option<Self> {
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
        let mut cgroups = Vec::new();
        for line in memberships.lines() {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let is_listed =
                |it: &&Version| controllers.split(',').any(|name| name == it.controller);
            for version in VERSIONS.iter().filter(is_listed) {
                // A container may be told its path on the host, and yet have its own as the root.
                cgroups.extend(Path::new(path).ancestors().map(|path| Self {
                    folder: root.join(version.mount).join(path),
                    version,
                }));
            }
        }
        let limited = cgroups
            .into_iter()
            .filter_map(|it| Some((it.memory()?.limit, it)));
        Some(limited.min_by_key(|(limit, _)| *limit)?.1)
    }

    /// `None` if it has no limit any more.
    pub fn memory(&self) -> Option<CgroupMemory> {
        let read = |file| fs::read_to_string(self.folder.join(file)).ok();
        let number = |file| read(file)?.trim().parse::<u64>().ok();
        let limit = number(self.version.limit).filter(|&limit| limit < UNLIMITED)?;
        let statistics = read("memory.stat")?;
        let inactive = number_in(&statistics, self.version.inactive_files)?;
        Some(CgroupMemory {
            limit,
            used: number(self.version.usage)?.saturating_sub(inactive),
            reclaimable: number_in(&statistics, self.version.active_files)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> Option<CgroupMemory> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Cgroup::under(root.path())?.memory()
    }

    const EXPECTED: Option<CgroupMemory> = Some(CgroupMemory {
        limit: 1000,
        used: 500,
        reclaimable: 30,
    });

    #[test]
    fn a_limit_on_an_outer_cgroup_counts() {
        let memory = memory_with(&[
            ("proc/self/cgroup", "0::/pod/proxy\n"),
            ("sys/fs/cgroup/pod/proxy/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "700\n"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "inactive_file 200\nactive_file 30\n",
            ),
        ]);
        assert_eq!(memory, EXPECTED);
    }

    #[test]
    fn a_container_of_version_1_finds_its_cgroup_at_the_root() {
        let statistics = "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 30\n";
        for (limit, expected) in [("1000\n", EXPECTED), ("9223372036854771712\n", None)] {
            let memory = memory_with(&[
                (
                    "proc/self/cgroup",
                    "5:cpu,cpuacct:/\n4:memory:/docker/1\n0::/\n",
                ),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
                ("sys/fs/cgroup/memory/memory.usage_in_bytes", "700\n"),
                ("sys/fs/cgroup/memory/memory.stat", statistics),
            ]);
            assert_eq!(memory, expected);
        }
    }
}
