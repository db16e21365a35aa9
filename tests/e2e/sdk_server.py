"""A server of both eras on the Python SDK: `sdk_server.py PORT` for Streamable HTTP, or no argument for stdio."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("python")


class Person(BaseModel):
    name: str


def ask_name() -> Elicit[Person]:
    return Elicit("Who is there?", Person)


@server.tool()
def greet(person: Annotated[Person, Resolve(ask_name)], context: Context) -> str:
    """Asks for a name in the way of the era in use, and says which revision that is."""
    return f"Hello {person.name}, in {context.protocol_version}"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
