"""A link with a long round trip, between this network namespace and a new one. `created` runs this file as the link.

It holds back each packet between two tun devices, since not every kernel has netem. Handshakes so pay as data does.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rig import Rig, until

# These addresses are reserved for examples, and exist only in the two namespaces.
NEAR, FAR = "192.0.2.1", "192.0.2.2"
ROUND_TRIP_SECONDS = 0.05

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
IPV4, TCP, SYN = 4, 6, 0x02
TLS_HANDSHAKE, SERVER_HELLO, PRE_SHARED_KEY = b"\x16\x03\x03", b"\x02", 41


def created(rig: Rig) -> list[str]:
    """Returns the command that runs another at the far end. `link.log` gets a line `PORT EVENT` for each handshake."""
    holder = rig.spawn("far", ["unshare", "--net", "sh", "-c", "echo ready && exec sleep infinity"])
    until(lambda: "ready" in (rig.folder / "far.log").read_text(), "the far namespace", 10)
    link, log = rig.spawn("link", [sys.executable, "-B", Path(__file__)]), rig.folder / "link.log"
    until(lambda: link.poll() is not None or "ready" in log.read_text(), "the link")
    assert link.poll() is None, log.read_text()

    at_far_end = ["nsenter", f"--target={holder.pid}", "--net"]
    _ip([], f"link set dev far netns {holder.pid}")
    for enter, device, own, peer in (([], "near", NEAR, FAR), (at_far_end, "far", FAR, NEAR)):
        _ip(enter, "link set dev lo up")
        _ip(enter, f"address add {own} peer {peer} dev {device}")
        _ip(enter, f"link set dev {device} up")
    return at_far_end


def _ip(enter: Sequence[str], command: str) -> None:
    subprocess.run([*enter, "ip", *command.split()], check=True)


def _open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def _resumes_session(segment: bytes) -> bool:
    """Whether this is a TLS 1.3 ServerHello that accepts a session's key. That much is not encrypted."""
    if segment[:3] != TLS_HANDSHAKE or segment[5:6] != SERVER_HELLO:
        return False
    # After the headers and the random bytes come the session id, the cipher, the compression and a length.
    session_id = 43
    extensions = segment[session_id + 1 + segment[session_id] + 5 : 5 + int.from_bytes(segment[3:5])]
    while extensions:
        if int.from_bytes(extensions[:2]) == PRE_SHARED_KEY:
            return True
        extensions = extensions[4 + int.from_bytes(extensions[2:4]) :]
    return False


def _log_handshake(packet: bytes) -> None:
    """Counted here because a server's own log leaves out a connection that never carries a request."""
    if packet[0] >> 4 != IPV4 or packet[9] != TCP:
        return
    tcp = packet[(packet[0] & 0x0F) * 4 :]
    port, flags, segment = int.from_bytes(tcp[:2]), tcp[13], tcp[(tcp[12] >> 4) * 4 :]
    if flags & SYN:
        print(port, "connection", flush=True)
    elif _resumes_session(segment):
        print(port, "resumed", flush=True)


def _carry_packets() -> None:
    near, far = _open_tun("near"), _open_tun("far")
    print("ready", flush=True)
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for source in select.select([near, far], [], [], wait)[0]:
            packet = os.read(source, 65536)
            on_the_way.append((time.monotonic() + ROUND_TRIP_SECONDS / 2, near if source == far else far, packet))
            if source == far:
                _log_handshake(packet)
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, destination, packet = on_the_way.popleft()
            # A device refuses packets until it is up, and the kernel sends some of its own at once.
            with suppress(OSError):
                os.write(destination, packet)


if __name__ == "__main__":
    _carry_packets()
