//! Everything that depends on the operating system. No other module uses a Unix API.

pub mod cgroup;
pub mod confinement;
pub mod environment;
pub mod files;
pub mod init;
pub mod launcher;
pub mod local_socket;
pub mod net;
pub mod process;
pub mod process_limit;
pub mod signals;
#[cfg(target_os = "linux")]
mod socket_filter;
pub mod stdio;
pub mod usage;

/// Returns freed memory to the system. The allocator would wait for more allocations to do that.
pub fn release_free_memory() {
    mimalloc::collect(true);
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system has a source of randomness");
    bytes
}
