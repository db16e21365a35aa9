"""What runs in the namespaces: replicas behind one host name, whose addresses change while callers keep counting."""

import socket
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

from clients.real.turn import enter_namespaces
from remote.callers import SERVER, Caller
from remote.replicas import PROGRAMS, Replica, is_listening, journal, start_all
from rig import Rig, until

NAME, PORT = "replicas.test", 8000
A, B, C, D = (f"127.0.0.{host}" for host in range(2, 6))
FRONTS = ("127.0.0.6", "127.0.0.7")
FRONT = """
const [own, behind, port] = process.argv.slice(1);
net.createServer((near) => stream.pipeline(near, net.connect(port, behind), near, () => {})).listen(port, own);
"""
# The proxy looks a name up again within about 5 s, and nothing shows that it has if the addresses are the same.
LOOKUP_SECONDS = 6.5


class Hosts:
    """Stands in for `/etc/hosts` in this mount namespace."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        subprocess.run(["mount", "--bind", path, "/etc/hosts"], check=True)

    def answer(self, *addresses: str) -> list[str]:
        """Returns the addresses in the resolver's order."""
        lines = "127.0.0.1 localhost\n" + "".join(f"{address} {NAME}\n" for address in addresses)
        # The mount holds on to this very file, and a lookup must never find it empty.
        with self.path.open("r+") as file:
            file.write(lines.ljust(256, "\n"))
        found = [str(it[4][0]) for it in socket.getaddrinfo(NAME, PORT, type=socket.SOCK_STREAM)]
        assert sorted(found) == sorted(addresses), f"the resolver gives {found}"
        return found


class Callers:
    def __init__(self, rig: Rig, name: str = "regular") -> None:
        self.rig, self.numbers = rig, count()
        self.proxy = rig.proxy({"mcpServers": {SERVER: {"url": f"http://{NAME}:{PORT}/mcp"}}})
        self.regulars = [Caller(self.proxy, f"{name}{number}") for number in range(9)]

    def count(self, callers: list[Caller]) -> set[str]:
        """Each must go on from her last count. Returns the addresses that served them."""
        steps = [caller.count() for caller in callers]
        for caller, step in zip(callers, steps, strict=True):
            assert step.count == len(caller.steps) and not step.tells, f"a session was lost: {step}"
        ids = {step.call.nonce for step in steps}
        return {run.replica for run in journal(self.rig) if run.id in ids}

    def homes_of_newcomers(self) -> set[str]:
        """Where new sessions go now. They are enough to reach every address, and are closed to leave no load."""
        self.count(self.regulars)
        homes = self.count([Caller(self.proxy, f"newcomer{next(self.numbers)}", "newcomer") for _ in range(12)])
        self.proxy.admin("DELETE", "/sessions?user=newcomer")
        return homes


def play(rig: Rig, node: str) -> None:
    hosts = Hosts(rig.folder / "hosts")
    first_order = hosts.answer(A, B, C)
    program = [node, *PROGRAMS["typescript"][1:]]
    start_all([Replica(rig, program, address, address, PORT) for address in (A, B, C, D)])
    callers = Callers(rig)
    assert callers.count(callers.regulars) == {A, B, C}, "the sessions are not spread"

    assert hosts.answer(C, B, A) != first_order
    deadline = time.monotonic() + LOOKUP_SECONDS
    while time.monotonic() < deadline:
        assert callers.homes_of_newcomers() == {A, B, C}, "a reordered answer has cost an address"

    hosts.answer(C, B, A, D)
    until(lambda: D in callers.homes_of_newcomers(), "new sessions at the added address", 30)

    hosts.answer(C, B, D)
    until(lambda: A not in callers.homes_of_newcomers(), "no more new sessions at the removed address", 30)
    assert callers.homes_of_newcomers() == {B, C, D}, "new sessions don't follow the answer"
    assert callers.count(callers.regulars) == {A, B, C}, "the removed address has not kept its sessions"
    outlive_a_front(rig, hosts, node)


def outlive_a_front(rig: Rig, hosts: Hosts, node: str) -> None:
    """Two addresses may lead to one server, and then its sessions need neither in particular."""
    fronts = {address: rig.spawn(address, [node, "-e", FRONT, address, A, str(PORT)]) for address in FRONTS}
    for address in fronts:
        until(partial(is_listening, address, PORT), f"the front at {address}")
    hosts.answer(*fronts)
    callers = Callers(rig, "fronted")
    callers.count(callers.regulars)
    fronts[FRONTS[0]].kill()
    until(lambda: callers.proxy.admin("GET", f"/servers/{SERVER}")["warnings"], "the dead front to be noticed")
    assert callers.count(callers.regulars) == {A}


if __name__ == "__main__":
    enter_namespaces(sys.argv[2])
    folder = Path(sys.argv[1])
    play(Rig(folder), str(folder / "node"))
