"""MCP servers that the tests put behind the proxy. Each has the one behaviour that some test needs."""
