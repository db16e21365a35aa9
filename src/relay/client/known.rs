//! The clients that need something done differently.

use std::time::Duration;

use crate::wire::Json;

pub struct KnownClient {
    /// What its `clientInfo.name` begins with. This is part of the format of session ids.
    pub name: &'static str,
    /// Set if it gives up on a server whose lists come late, and then shows none of its tools.
    /// Run headless, these allow about 2 s and 1 s for the proxy's start, the handshake and the
    /// lists together.
    pub longest_wait: Option<Duration>,
    /// Whether it shows its model no text beside `structuredContent`, which any result may have.
    pub hides_notices: bool,
}

static KNOWN: [KnownClient; 4] = [
    KnownClient {
        name: "claude-code",
        longest_wait: Some(Duration::from_millis(1200)),
        hides_notices: true,
    },
    KnownClient {
        name: "codex-mcp-client",
        longest_wait: Some(Duration::from_millis(600)),
        hides_notices: true,
    },
    // Pydantic AI goes by the name of its MCP library.
    KnownClient {
        name: "fastmcp",
        longest_wait: None,
        hides_notices: true,
    },
    KnownClient {
        name: "Visual Studio Code",
        longest_wait: None,
        hides_notices: true,
    },
];

impl KnownClient {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| name.starts_with(known.name))
    }

    pub fn of(client_info: &Json) -> Option<&'static Self> {
        Self::named(&client_info.object()?.str("name")?)
    }
}
