//! Reads `/proc`. Memory is the proportional set size, PSS, which divides each shared page among its
//! users. The sizes of many copies of one program so add up to what they really take.

use std::fs;

use super::number_in;

/// Each process's id, with those of its parent and its session.
pub fn processes() -> impl Iterator<Item = (u32, [u32; 2])> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(|pid| Some((pid, parent_and_session(pid)?)))
}

/// False for a process that has exited, even if nobody has reaped it.
pub fn is_running(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| !fields.starts_with('Z'))
}

pub fn is_suspended(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields.starts_with('T'))
}

fn parent_and_session(pid: u32) -> Option<[u32; 2]> {
    let fields = stat(pid)?;
    let field = |index| fields.split(' ').nth(index)?.parse().ok();
    Some([field(1)?, field(3)?])
}

/// What follows the name in parentheses: the state, the parent, the group, the session, and more.
fn stat(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.into())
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
