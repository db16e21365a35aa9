"""A LangChain agent whose tools come from the proxy."""

from datetime import timedelta

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient


async def ask(prompt: str, *, model: str, url: str, key: str, user: str, thread: str, timeout: float = 300) -> str:
    headers = {"Authorization": f"Bearer {key}", "X-Mcp-User": user, "X-Mcp-Thread": thread}
    session = {"read_timeout_seconds": timedelta(seconds=timeout)}
    client = MultiServerMCPClient(
        {"sidecar": {"transport": "streamable_http", "url": url, "headers": headers, "session_kwargs": session}}
    )
    agent = create_agent(model, await client.get_tools())
    state = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
    return str(state["messages"][-1].text)
