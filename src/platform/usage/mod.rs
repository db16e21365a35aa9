//! Which processes there are, and how much memory they take. All of this blocks.

#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(target_os = "macos"), path = "linux.rs")]
mod system;

use std::collections::{HashMap, HashSet};

pub use self::system::{is_running, is_suspended, of_process};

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
        for (pid, leaders) in system::processes() {
            for leader in leaders {
                dependents.entry(leader).or_default().push(pid);
            }
        }
        let sizes = HashMap::new();
        Self { dependents, sizes }
    }

    /// A process, and then all that it has started. A browser leaves its server's session, but stays
    /// its child. An orphan does the opposite.
    pub fn family_of(&self, root: u32) -> Vec<u32> {
        let (mut family, mut unvisited) = (Vec::new(), vec![root]);
        let mut seen = HashSet::from([root]);
        while let Some(pid) = unvisited.pop() {
            family.push(pid);
            let dependents = self.dependents.get(&pid).into_iter().flatten();
            unvisited.extend(dependents.filter(|&&it| seen.insert(it)));
        }
        family
    }

    /// `None` if the process is gone.
    pub fn tree(&mut self, root: u32) -> Option<ProcessTree> {
        let pids = self.family_of(root);
        let mut size_of = |pid| *self.sizes.entry(pid).or_insert_with(|| of_process(pid));
        size_of(root)?;
        let bytes = pids.iter().copied().filter_map(size_of).sum();
        Some(ProcessTree { pids, bytes })
    }
}

/// The number after `key`, in a file of the kernel's that has one such pair in each line.
pub(super) fn number_in(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
