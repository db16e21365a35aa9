"""Starts and ends the replicas of a counting server, and reads the journal that they share."""

import socket
import sys
from dataclasses import dataclass
from signal import Signals
from typing import NamedTuple

from rig import E2E, Rig, until

PROGRAMS = {
    "python": [sys.executable, str(E2E / "servers/counting_server.py")],
    "typescript": ["node", str(E2E / "servers/counting_server.mjs")],
}


def is_listening(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@dataclass
class Replica:
    rig: Rig
    program: list[str]
    name: str
    address: str
    port: int

    def start(self) -> None:
        self.process = self.rig.spawn(self.name, [*self.program, self.name, self.address, str(self.port)])

    def await_listening(self) -> None:
        def is_up() -> bool:
            assert self.process.poll() is None, (self.rig.folder / f"{self.name}.log").read_text()
            return is_listening(self.address, self.port)

        until(is_up, f"{self.name} to listen")

    def restart(self, signal: Signals) -> None:
        self.process.send_signal(signal)
        self.process.wait(60)
        self.start()
        self.await_listening()


def start_all(replicas: list[Replica]) -> None:
    for replica in replicas:
        replica.start()
    for replica in replicas:
        replica.await_listening()


class Run(NamedTuple):
    id: str
    replica: str
    session: str


def journal(rig: Rig) -> list[Run]:
    path = rig.folder / "journal"
    path.touch()
    # The last line may be half written.
    return [Run(*line.split()) for line in path.read_text().split("\n")[:-1]]
