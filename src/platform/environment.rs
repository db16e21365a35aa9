//! Keeps the proxy's environment, which holds its keys, from the processes that it starts.

/// Hides the environment and the memory from `/proc`. Call it first, before any thread is started.
pub fn hide() {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};

        // Root may read any process's files in `/proc`, so there must be nothing left to read.
        let _ = erase_original();
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    }
}

/// `/proc/PID/environ` shows the memory in which the kernel put the variables at the start. They
/// are moved out of it, and it is filled with zeros.
#[cfg(target_os = "linux")]
fn erase_original() -> Option<()> {
    use std::os::unix::fs::FileExt;

    // The numbers that proc_pid_stat(5) gives to the fields. The second is a name in parentheses.
    const FIRST_AFTER_NAME: usize = 3;
    const THREADS: usize = 20;
    const ENVIRONMENT_START: usize = 50;
    const ENVIRONMENT_END: usize = 51;

    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let (_, fields) = stat.rsplit_once(") ")?;
    let field = |number: usize| {
        fields
            .split(' ')
            .nth(number - FIRST_AFTER_NAME)?
            .parse::<u64>()
            .ok()
    };
    if field(THREADS)? != 1 {
        return None;
    }
    let (start, end) = (field(ENVIRONMENT_START)?, field(ENVIRONMENT_END)?);
    let memory = std::fs::File::options()
        .write(true)
        .open("/proc/self/mem")
        .ok()?;

    let is_settable =
        |name: &std::ffi::OsStr| !name.is_empty() && !name.as_encoded_bytes().contains(&b'=');
    for (name, value) in std::env::vars_os().filter(|(name, _)| is_settable(name)) {
        // SAFETY: there is no other thread that could be reading the environment.
        #[allow(unsafe_code)]
        unsafe {
            std::env::set_var(name, value)
        };
    }
    let zeros = vec![0; usize::try_from(end.checked_sub(start)?).ok()?];
    memory.write_all_at(&zeros, start).ok()
}
