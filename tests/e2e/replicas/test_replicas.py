"""Two replicas that share only a session key, behind nginx with no stickiness."""

import json
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

from rig import E2E, Proxy, Rig, http, until
from rig.balancer import start_balancer
from sdk.clients import Agent, python, typescript

LEDGER = {"command": sys.executable, "args": [str(E2E / "servers/ledger_server.py")], "inheritEnv": ["REPLICA"]}
CONFIG = {"mcpServers": {"ledger": LEDGER}}


def environment(replica: str) -> dict[str, str]:
    return {"REPLICA": replica, "MCP_SIDECAR_SESSION_KEY": "the-key-that-all-replicas-share-0123456789"}


@dataclass
class Fleet:
    rig: Rig
    replicas: dict[str, Proxy]
    # The same interface at nginx's port.
    front: Proxy

    def hold(self, replica: str) -> None:
        (self.rig.folder / f"{replica}.hold").touch()

    def release(self, replica: str) -> None:
        (self.rig.folder / f"{replica}.hold").unlink(missing_ok=True)

    def held(self, replica: str) -> int:
        return len(list(self.rig.folder.glob(f"{replica}.held.*")))

    def runs(self) -> Counter[str]:
        """How often each call reached a server."""
        return Counter(call for ledger in self.rig.folder.glob("*.ledger") for call in ledger.read_text().split())

    def start_successor(self, old: str, new: str) -> None:
        """At the same address, and with an empty state folder, as a new pod has."""
        proxy, state = self.replicas[old], {"MCP_SIDECAR_STATE_DIR": f"{new}-state"}
        assert isinstance(proxy.process.args, list)
        self.rig.spawn(new, proxy.process.args, env={**os.environ, **environment(new), **state})
        until(lambda: http("GET", f"{proxy.ops}/readyz")[0] == 200, new)


@pytest.fixture
def fleet(rig: Rig) -> Fleet:
    replicas = {name: rig.proxy(CONFIG, environment(name), name) for name in ("a", "b")}
    front = replace(replicas["a"], port=start_balancer(rig, [replica.port for replica in replicas.values()]))
    return Fleet(rig, replicas, front)


class Traffic:
    """A client that makes one call after another until it is stopped, or one fails."""

    def __init__(self, name: str, agent: Agent, threads: ThreadPoolExecutor) -> None:
        self.name, self.agent, self.stop = name, agent, threading.Event()
        # Each call's id, and the replica that served it.
        self.served: dict[str, str] = {}
        self.outcome = threads.submit(self.run)

    def run(self) -> None:
        while not self.stop.wait(0.01):
            call = f"{self.name}-{len(self.served)}"
            self.served[call] = self.agent.call("ledger__record", id=call)

    def await_calls(self, replica: str) -> None:
        def count() -> int:
            if self.outcome.done():
                self.outcome.result()
            return list(self.served.values()).count(replica)

        goal = count() + 5
        until(lambda: count() >= goal, f"calls by the {self.name} client to {replica}")


def restart(fleet: Fleet, clients: list[Traffic], old: str, survivor: str, new: str) -> None:
    """Ends a replica with a call of each client in flight on it, and starts another in its place."""
    proxy = fleet.replicas[old]
    fleet.hold(old)
    until(lambda: fleet.held(old) == len(clients), f"a call of each client on {old}")
    proxy.process.terminate()
    until(lambda: http("GET", proxy.url)[0] == 0, f"{old} to stop listening")
    assert http("GET", f"{proxy.ops}/readyz")[0] == 503
    fleet.release(old)
    assert proxy.process.wait(60) == 0

    for client in clients:
        client.await_calls(survivor)
    fleet.start_successor(old, new)
    for client in clients:
        client.await_calls(new)


def test_no_call_fails_or_runs_twice_in_a_rolling_restart(fleet: Fleet) -> None:
    with (
        python("http", fleet.front.url) as modern,
        typescript("http", fleet.front.url) as legacy,
        ThreadPoolExecutor() as threads,
    ):
        clients = [Traffic("modern", modern, threads), Traffic("legacy", legacy, threads)]
        try:
            restart(fleet, clients, old="a", survivor="b", new="c")
            restart(fleet, clients, old="b", survivor="c", new="d")
        finally:
            for replica in fleet.replicas:
                fleet.release(replica)
            for client in clients:
                client.stop.set()
            for client in clients:
                client.outcome.result()

    assert fleet.runs() == Counter(call for client in clients for call in client.served)


def test_a_call_on_a_killed_replica_is_not_sent_to_the_other(fleet: Fleet) -> None:
    for replica in fleet.replicas:
        fleet.hold(replica)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(fleet.front.call, "ledger__record", {"id": "once"})
        victim = until(lambda: next(filter(fleet.held, fleet.replicas), None), "the call to arrive")
        for replica in fleet.replicas.keys() - {victim}:
            fleet.release(replica)
        fleet.replicas[victim].process.kill()
        with pytest.raises(json.JSONDecodeError) as failure:
            call.result()

    assert "502 Bad Gateway" in failure.value.doc
    assert "result" in fleet.front.call("ledger__record", {"id": "next"})
    assert fleet.runs() == {"once": 1, "next": 1}
