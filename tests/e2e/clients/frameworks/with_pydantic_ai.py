"""A Pydantic AI agent whose tools come from the proxy."""

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset


async def ask(prompt: str, *, model: str, url: str, key: str, user: str, thread: str, timeout: float = 300) -> str:
    headers = {"Authorization": f"Bearer {key}", "X-Mcp-User": user, "X-Mcp-Thread": thread}
    # By default, a tool's second error ends the run.
    sidecar = MCPToolset(url, headers=headers, read_timeout=timeout, tool_error_behavior="failed")
    result = await Agent(model, toolsets=[sidecar]).run(prompt)
    return result.output
