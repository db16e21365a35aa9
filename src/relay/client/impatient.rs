//! The clients that give up on a server whose lists come late, and then show none of its tools.

use std::time::Duration;

use crate::wire::Json;

/// How long each may be kept waiting, by `clientInfo.name`. Run headless, they allow about 2 s and
/// 1 s for the proxy's start, the handshake and the lists together.
const LONGEST_WAITS: [(&str, Duration); 2] = [
    ("claude-code", Duration::from_millis(1200)),
    ("codex-mcp-client", Duration::from_millis(600)),
];

/// `None` for a client that is not known to give up.
pub fn longest_wait(client_info: &Json) -> Option<Duration> {
    let client_info = client_info.object()?;
    let name = client_info.str("name")?;
    let (_, wait) = LONGEST_WAITS.iter().find(|(known, _)| *known == name)?;
    Some(*wait)
}
