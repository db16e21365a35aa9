"""A stdio server on the Python SDK that reads and writes any file, with two tools named as the npm server's are."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("files")


@server.tool()
def read_text_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError as error:
        raise ToolError(str(error)) from error


@server.tool()
def write_file(path: str, content: str) -> None:
    try:
        Path(path).write_text(content)
    except OSError as error:
        raise ToolError(str(error)) from error


if __name__ == "__main__":
    server.run()
