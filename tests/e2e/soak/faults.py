"""What goes wrong while the calls run. Each fault mends what it broke, unless that is the proxy's job."""

import os
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from random import Random
from threading import Event
from time import sleep
from typing import TypeVar

from load import usage
from rig import until

from .stage import CALL_TIMEOUT, MAX_SESSIONS, Stage
from .traffic import USERS

T = TypeVar("T")
Fault = Callable[[Stage, Random], None]


def _outage(random: Random) -> None:
    """Mostly longer than callers wait."""
    sleep(random.uniform(0.5, 3) * CALL_TIMEOUT)


def _signal_a_child(stage: Stage, random: Random, first: signal.Signals, then: signal.Signals | None = None) -> None:
    # The proxy may end a child at any time, and a descriptor can't come to mean another process, as an id can.
    def pick() -> int | None:
        with suppress(IndexError, ProcessLookupError):
            return os.pidfd_open(random.choice(usage.children(stage.proxy)))
        return None

    child = until(pick, "a child")
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(child, first)
        if then:
            _outage(random)
            signal.pidfd_send_signal(child, then)
    os.close(child)


def kill_child(stage: Stage, random: Random) -> None:
    _signal_a_child(stage, random, signal.SIGKILL)


def freeze_child(stage: Stage, random: Random) -> None:
    _signal_a_child(stage, random, signal.SIGSTOP, signal.SIGCONT)


def freeze_child_for_good(stage: Stage, random: Random) -> None:
    _signal_a_child(stage, random, signal.SIGSTOP)


def restart_remote(stage: Stage, random: Random) -> None:
    backend = random.choice(list(stage.remote.values()))
    backend.process.kill()
    backend.process.wait()
    backend.start()


def freeze_remote(stage: Stage, random: Random) -> None:
    backend = random.choice(list(stage.remote.values()))
    backend.process.send_signal(signal.SIGSTOP)
    _outage(random)
    backend.process.send_signal(signal.SIGCONT)


def close_sessions(stage: Stage, random: Random) -> None:
    stage.proxy.admin("DELETE", f"/sessions?user={random.choice(USERS)}")


def change_connection(stage: Stage, random: Random) -> None:
    name = random.choice(list(stage.entries))
    stage.entries[name]["headers" if name in stage.remote else "env"] = {"EDITION": str(random.random())}
    stage.reload()


def disable_server(stage: Stage, random: Random) -> None:
    entry = random.choice(list(stage.entries.values()))
    for is_enabled in (False, True):
        entry["enabled"] = is_enabled
        stage.reload()


def shrink_pool(stage: Stage, random: Random) -> None:
    for size in (random.randint(4, 8), MAX_SESSIONS):
        stage.settings["maxSessions"] = size
        stage.reload()


def break_config(stage: Stage, _: Random) -> None:
    stage.reload(is_broken=True)


# The faults of one lane come one after another. Lanes overlap.
LANES: list[list[Fault]] = [
    [kill_child, freeze_child, freeze_child_for_good],
    [restart_remote, freeze_remote, close_sessions],
    [change_connection, disable_server, shrink_pool, break_config],
]


def inflict(
    lane: list[Callable[[T, Random], None]],
    stage: T,
    random: Random,
    done: Counter[str],
    stop: Event,
    pauses: tuple[float, float] = (0.2, 1.5),
) -> None:
    while True:
        for fault in random.sample(lane, len(lane)):
            if stop.wait(random.uniform(*pauses)):
                return
            fault(stage, random)
            done[f"fault {fault.__name__}"] += 1
