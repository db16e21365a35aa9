"""Plays the windows of an MCP client on a laptop, with no real application."""
