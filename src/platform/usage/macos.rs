//! Asks the kernel. Memory is the resident size, which counts a shared page for each of its users.

use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

/// Each process's id, with those of its parent and its session.
pub fn processes() -> impl Iterator<Item = (u32, [u32; 2])> {
    let system = read(ProcessesToUpdate::All, ProcessRefreshKind::nothing());
    let processes = system.iter().flat_map(System::processes);
    let described = processes.filter_map(|(pid, process)| {
        let leaders = [process.parent()?, process.session_id()?];
        Some((pid.as_u32(), leaders.map(Pid::as_u32)))
    });
    Vec::from_iter(described).into_iter()
}

/// False for a process that has exited, even if nobody has reaped it.
pub fn is_running(pid: u32) -> bool {
    of_process(pid).is_some_and(|bytes| bytes > 0)
}

pub fn is_suspended(pid: u32) -> bool {
    let pid = Pid::from_u32(pid);
    let system = read(
        ProcessesToUpdate::Some(&[pid]),
        ProcessRefreshKind::nothing(),
    );
    system.and_then(|it| Some(it.process(pid)?.status())) == Some(ProcessStatus::Stop)
}

pub fn of_process(pid: u32) -> Option<u64> {
    let pid = Pid::from_u32(pid);
    let wanted = ProcessRefreshKind::nothing().with_memory();
    let system = read(ProcessesToUpdate::Some(&[pid]), wanted)?;
    Some(system.process(pid)?.memory())
}

fn read(processes: ProcessesToUpdate, wanted: ProcessRefreshKind) -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(processes, true, wanted);
    Some(system)
}
