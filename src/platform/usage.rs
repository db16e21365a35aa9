//! How much memory processes take. Without `/proc`, nothing is known.

use std::collections::HashMap;
use std::fs;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub processes: usize,
    pub resident_bytes: u64,
}

/// By the id of each process group. A server leads the group of all that it has started.
pub fn of_process_groups() -> HashMap<u32, Usage> {
    let mut groups = HashMap::<u32, Usage>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
        if let Some((group, pages)) = group_and_pages(&stat) {
            let usage = groups.entry(group).or_default();
            usage.processes += 1;
            usage.resident_bytes += pages * rustix::param::page_size() as u64;
        }
    }
    groups
}

fn group_and_pages(stat: &str) -> Option<(u32, u64)> {
    // The numbers that proc_pid_stat(5) gives to the fields. The second is a name in parentheses.
    const FIRST_AFTER_NAME: usize = 3;
    const GROUP: usize = 5;
    const RESIDENT_PAGES: usize = 24;

    let (_, fields) = stat.rsplit_once(") ")?;
    let field = |number: usize| fields.split(' ').nth(number - FIRST_AFTER_NAME);
    Some((
        field(GROUP)?.parse().ok()?,
        field(RESIDENT_PAGES)?.parse().ok()?,
    ))
}
