fn main() -> std::process::ExitCode {
    mcp_sidecar::run()
}
