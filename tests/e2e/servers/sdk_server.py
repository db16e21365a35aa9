"""A server of both eras on the Python SDK: `sdk_server.py PORT` for Streamable HTTP, or no argument for stdio."""

import sys
from pathlib import Path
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


@server.tool()
def append(path: str, line: str) -> str:
    """Adds a line to a file, which so shows how often the tool ran."""
    with Path(path).open("a") as file:
        print(line, file=file)
    return "Added"


@server.tool()
def sign(path: str, person: Annotated[Person, Resolve(ask_name)]) -> str:
    """Asks for a name, and adds it to a file."""
    return append(path, person.name)


class Lines(BaseModel):
    lines: list[str]


@server.tool()
def repeat(text: str, times: int) -> Lines:
    """Has an output schema, and structured content of any length."""
    return Lines(lines=[f"{number}: {text}" for number in range(times)])


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
