/// The system's allocator cost a tenth of a small call, and kept the memory of large ones.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mcp_sidecar::run()
}
