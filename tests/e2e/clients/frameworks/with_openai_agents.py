"""An agent on the OpenAI Agents SDK whose tools come from the proxy."""

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp


async def ask(prompt: str, *, model: str, url: str, key: str, user: str, thread: str, timeout: float = 60) -> str:
    headers = {"Authorization": f"Bearer {key}", "X-Mcp-User": user, "X-Mcp-Thread": thread}
    # The default of 5 seconds is short for a call that has to start its server.
    sidecar = MCPServerStreamableHttp({"url": url, "headers": headers}, client_session_timeout_seconds=timeout)
    async with sidecar:
        result = await Runner.run(Agent(name="assistant", model=model, mcp_servers=[sidecar]), prompt, max_turns=20)
    return result.final_output_as(str)
