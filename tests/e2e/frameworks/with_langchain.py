"""A LangChain agent whose tools come from the proxy."""

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient


async def ask(prompt: str, *, model: str, url: str, key: str, user: str, thread: str) -> str:
    headers = {"Authorization": f"Bearer {key}", "X-Mcp-User": user, "X-Mcp-Thread": thread}
    client = MultiServerMCPClient({"sidecar": {"transport": "streamable_http", "url": url, "headers": headers}})
    agent = create_agent(model, await client.get_tools())
    state = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
    return str(state["messages"][-1].text)
