//! How much memory processes take. Without `/proc`, nothing is known.
//!
//! It is counted as the proportional set size, PSS, which divides each shared page among its users.
//! The sizes of many copies of one program so add up to what they really take. All of this blocks.

use std::collections::{HashMap, HashSet};
use std::fs;

/// The processes that were running at one moment.
pub struct ProcessTable {
    /// By the id of a process: its children, and the other members of the session that it leads.
    dependents: HashMap<u32, Vec<u32>>,
    /// Those that have been measured, since that costs a walk through all their pages.
    sizes: HashMap<u32, Option<u64>>,
}

/// A process with all that it has started.
pub struct ProcessTree {
    pub pids: Vec<u32>,
    pub bytes: u64,
}

impl ProcessTable {
    pub fn read() -> Self {
        let mut dependents = HashMap::<u32, Vec<u32>>::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            for leader in parent_and_session(pid).into_iter().flatten() {
                dependents.entry(leader).or_default().push(pid);
            }
        }
        let sizes = HashMap::new();
        Self { dependents, sizes }
    }

    /// A browser leaves its server's session, but stays its child. An orphan does the opposite.
    /// `None` if the process is gone.
    pub fn tree(&mut self, root: u32) -> Option<ProcessTree> {
        let mut size_of = |pid| *self.sizes.entry(pid).or_insert_with(|| of_process(pid));
        let mut tree = ProcessTree {
            pids: vec![root],
            bytes: size_of(root)?,
        };
        let mut seen = HashSet::from([root]);
        let mut unvisited = vec![root];
        while let Some(pid) = unvisited.pop() {
            let dependents = self.dependents.get(&pid).into_iter().flatten();
            for &dependent in dependents.filter(|&&it| seen.insert(it)) {
                unvisited.push(dependent);
                tree.pids.push(dependent);
                tree.bytes += size_of(dependent).unwrap_or(0);
            }
        }
        Some(tree)
    }
}

fn parent_and_session(pid: u32) -> Option<[u32; 2]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // After the name in parentheses come the state, the parent, the group and the session.
    let (_, fields) = stat.rsplit_once(") ")?;
    let field = |index| fields.split(' ').nth(index)?.parse().ok();
    Some([field(1)?, field(3)?])
}

/// A process that can't be traced, as a setuid one, shows only its resident size.
pub fn of_process(pid: u32) -> Option<u64> {
    let kibibytes = |file, key| {
        number_in(
            &fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?,
            key,
        )
    };
    let size = kibibytes("smaps_rollup", "Pss:").or_else(|| kibibytes("status", "VmRSS:"));
    Some(size? << 10)
}

/// The number after `key`, in a file of the kernel's that has one such pair in each line.
pub(super) fn number_in(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
