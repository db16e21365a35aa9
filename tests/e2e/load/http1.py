"""HTTP/1.1 framing, for both ends."""

from asyncio import StreamReader
from collections.abc import Mapping


def head(first_line: str, headers: Mapping[str, object]) -> bytes:
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode()


def chunk(data: bytes) -> bytes:
    """An empty one ends the body."""
    return b"%x\r\n%b\r\n" % (len(data), data)


async def read_head(reader: StreamReader) -> tuple[list[str], dict[str, str]]:
    """The words of the first line, and the headers by their lower-case names."""
    first_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
    return first_line.split(), {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}


async def read_body(reader: StreamReader, headers: Mapping[str, str]) -> bytes:
    if "transfer-encoding" not in headers:
        return await reader.readexactly(int(headers.get("content-length", 0)))
    parts: list[bytes] = []
    while not parts or parts[-1]:
        size = int(await reader.readuntil(b"\r\n"), 16)
        parts.append((await reader.readexactly(size + 2))[:-2])
    return b"".join(parts)
