"""One proxy in front of several replicas of a stateful server, on the official SDKs."""

import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
from signal import SIGKILL, SIGTERM

import pytest

from clients.real.turn import run_in_namespaces, why_no_namespaces
from remote.callers import SERVER, Caller, audit
from remote.replicas import PROGRAMS, Replica, journal, start_all
from rig import Proxy, Rig, free_port, until

# The longest pause between each one's calls. The slowest often miss a whole restart, and meet the new process.
PAUSES = [0.1] * 6 + [0.3] * 6 + [3.0] * 3


class Traffic:
    """Regular callers, who stay throughout, and visitors, whose new sessions can go to a replica that has come back."""

    def __init__(self, rig: Rig, proxy: Proxy) -> None:
        self.rig, self.proxy, self.stop = rig, proxy, threading.Event()
        self.regulars = [Caller(proxy, f"regular{number}") for number in range(len(PAUSES))]
        self.visitors: list[Caller] = []
        self.jobs: list[Future[None]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor(len(PAUSES) + 1) as threads:
            self.jobs = [threads.submit(self.stay, *it) for it in zip(self.regulars, PAUSES, strict=True)]
            self.jobs.append(threads.submit(self.visit))
            try:
                yield
            finally:
                self.stop.set()
        for job in self.jobs:
            job.result()

    def stay(self, caller: Caller, pause: float) -> None:
        random = Random(caller.thread)
        while not self.stop.wait(random.uniform(0, pause)):
            caller.count()

    def visit(self) -> None:
        for number in count():
            if self.stop.wait(0.05):
                return
            self.visitors.append(visitor := Caller(self.proxy, f"visitor{number}", "visitor"))
            visitor.count()
            visitor.count()

    def await_calls(self, replicas: list[Replica]) -> None:
        since = len(journal(self.rig))

        def have_served() -> bool:
            for job in filter(Future.done, self.jobs):
                job.result()
            served = Counter(run.replica for run in journal(self.rig)[since:])
            return all(served[replica.name] >= 3 for replica in replicas)

        until(have_served, "calls to every replica")


@pytest.mark.parametrize("sdk", PROGRAMS)
def test_no_call_runs_twice_and_no_count_restarts_untold_as_replicas_are_rolled_and_killed(rig: Rig, sdk: str) -> None:
    replicas = [Replica(rig, PROGRAMS[sdk], name, "127.0.0.1", free_port()) for name in "abc"]
    start_all(replicas)
    # The Python SDK speaks both eras, and would keep no session for these modern callers.
    entry = {"urls": [f"http://127.0.0.1:{replica.port}/mcp" for replica in replicas], "protocol": "legacy"}
    traffic = Traffic(rig, rig.proxy({"mcpServers": {SERVER: entry}}))

    with traffic.running():
        until(lambda: all(caller.steps for caller in traffic.regulars), "everyone's first call")
        assert {run.replica for run in journal(rig) if run.id.startswith("regular")} == {"a", "b", "c"}
        for signal in (SIGTERM, SIGKILL):
            # As in a rollout, the next goes as soon as the last listens, though that may still be cooling off.
            for replica in replicas:
                replica.restart(signal)
            traffic.await_calls(replicas)

    assert not [step for caller in traffic.regulars if (step := caller.count()).count is None]
    callers = traffic.regulars + traffic.visitors
    restarts = audit(callers, journal(rig))
    print(Counter((step.source, *step.call.outcomes) for caller in callers for step in caller.steps), restarts)
    assert restarts.total() >= len(traffic.regulars), "each regular must have lost a session"


def test_sessions_follow_the_addresses_of_a_name_and_none_is_lost(tmp_path: Path) -> None:
    if reason := why_no_namespaces():
        pytest.skip(f"no namespace can be made here for a private /etc/hosts: {reason}")
    # The namespaces have only the system's PATH.
    node = shutil.which("node")
    assert node, "node is not on the PATH"
    (tmp_path / "node").symlink_to(node)
    run_in_namespaces("remote.moving_name", tmp_path, 180)
