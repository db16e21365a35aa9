"""An operator who changes all that the admin API can, and rotates the state key, while replicas are frozen.

Each change is checked twice. A call that is sent to a frozen replica after the change was acknowledged must meet it,
though that call is the first thing that the replica sees. And soon afterwards, every replica must report it.
"""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from random import Random
from typing import Any

from load.backends import HttpBackend, stdio_entry
from load.client import Caller
from rig import ADMIN_TOKEN, BINARY, Proxy, Rig, http, until

from . import fleet
from .fleet import JOURNAL, Fleet
from .probes import Probe
from .stage import Server, Servers
from .traffic import AWAITED_TOOL, Call, Record

KEY, PREVIOUS_KEY = "MCP_SIDECAR_STATE_KEY", "MCP_SIDECAR_PREVIOUS_STATE_KEY"
# Each user has a process of this server, with their secret in its arguments.
PERSONAL = "personal"
# What the added servers and profiles lead to.
ADDED = "added"
SERVERS: Servers = fleet.SERVERS | {
    PERSONAL: Server("stdio", "legacy", "user"),
    ADDED: Server("http", "modern", "user"),
}


def entries(rig: Rig) -> dict[str, Any]:
    entry = stdio_entry(PERSONAL, "legacy", f"--journal={rig.folder / JOURNAL}", "--mark=${secret:token}")
    return {PERSONAL: entry | {"isolation": "user"}}


def at_once(*jobs: Callable[[], object]) -> None:
    with ThreadPoolExecutor(len(jobs)) as threads:
        for job in [threads.submit(job) for job in jobs]:
            job.result()


class Operator:
    def __init__(self, fleet: Fleet, random: Random, record: Record) -> None:
        self.fleet, self.random, self.record = fleet, random, record
        self.backend = HttpBackend(fleet.rig, ADDED, "modern", f"--journal={fleet.journal}")
        self.serials = count()
        # The replica that takes the admin requests. It is neither frozen nor replaced meanwhile.
        self.desk = fleet.replicas[0]
        self.draining: list[Proxy] = []
        self.previous_key = ""

        # What every replica must agree with.
        self.secrets: dict[str, str] = {}
        self.forgotten: set[str] = set()
        self.ended_secrets: list[str] = []
        self.server = self.profile = ""
        # For each paused server, how many calls had begun when its pause was acknowledged.
        self.paused: dict[str, int] = {}
        # Keyed calls whose results are in the store.
        self.stored: list[Probe] = []
        self.replace_server()
        self.replace_profile()

    def rotate_key(self) -> None:
        """The three steps of a rotation, each with a freeze in its middle."""
        env = self.fleet.env
        self.previous_key = env[KEY]
        env |= {KEY: self.random.randbytes(32).hex(), PREVIOUS_KEY: self.previous_key}
        self.roll()
        self.freeze(2, self.rekey_some)
        del env[PREVIOUS_KEY]
        self.roll()
        self.check_all_opens()
        self.record.events["key rotations"] += 1

    def roll(self) -> None:
        """One replica sleeps through the start of it, and wakes beside one that has other keys."""
        old = list(self.fleet.replicas)
        self.freeze(1, self.replace_bystander)
        for replica in old:
            if replica in self.fleet.replicas:
                self.fleet.add()
                self.fleet.remove(replica)

    def replace_bystander(self, bystanders: list[Proxy]) -> None:
        """It is not waited for here, since it has calls that wait for a resume."""
        self.fleet.add()
        bystanders[0].process.terminate()
        self.draining.append(bystanders[0])

    def rekey_some(self, _: list[Proxy]) -> None:
        assert self.rekey() > len(self.secrets)

    def rekey(self) -> int:
        """Returns how many values were under the previous key."""
        env = {**os.environ, **self.fleet.env, PREVIOUS_KEY: self.previous_key}
        env["MCP_SIDECAR_STATE_DIR"] = str(self.fleet.rig.folder / "rekey-state")
        argv = [str(BINARY), "state", "rekey", "--config", str(self.desk.config)]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        moved = re.search(r"encrypted anew: (\d+)", done.stdout)
        assert done.returncode == 0 and moved, done
        return int(moved[1])

    def freeze(self, how_many: int, meanwhile: Callable[[list[Proxy]], None]) -> None:
        """Changes are made both while the victims' leases stand, and once they have ended."""
        until(self.know_each_other, "the replicas to know each other")
        self.desk, *others = self.random.sample(self.fleet.replicas, len(self.fleet.replicas))
        victims, bystanders = others[:how_many], others[how_many:]
        keepers = {self.settle_user(victim): victim for victim in victims}
        early, late = ([self.settle_user(home) for home in (*victims, self.desk)] for _ in range(2))
        resumed, paused = self.random.sample(list(fleet.SERVERS), 2)
        old_server, old_profile = self.server, self.profile
        changes: list[Callable[[], None]] = [self.replace_server, self.replace_profile]
        changes += [partial(self.put_secret, user) for user in keepers]

        self.pause(resumed)
        # Their results are written on waking, when the state may be under another key.
        slow = [self.probe(it, PERSONAL, user, is_keyed=True, seconds=1) for user, it in keepers.items()]
        # These end while their replica is frozen, and their users are forgotten before it has read the results.
        orphans = [self.probe(victims[0], PERSONAL, users[0], is_keyed=True, seconds=1) for users in (early, late)]
        until(lambda: {it.call.nonce for it in slow + orphans} <= self.ran(), "the slow calls to begin")
        with self.frozen(victims):
            at_once(
                partial(self.resume, resumed),
                partial(self.pause, paused),
                *changes,
                *(partial(self.forget, user) for user in early),
            )
            until(lambda: self.leases().isdisjoint(it.port for it in victims), "the victims' leases to end")
            at_once(partial(meanwhile, bystanders), *changes, *(partial(self.forget, user) for user in late))

            held = [self.probe(it, paused) for it in (*victims, self.desk)]
            released = [self.probe(it, resumed) for it in victims]
            renewed = [self.probe(it, PERSONAL, user) for user, it in keepers.items()]
            refused = [self.probe(it, PERSONAL, user) for it in victims for user in early + late]
            refused += [self.probe(it, ADDED, prefix=old_server) for it in victims]
            refused += [self.probe(it, ADDED, profile=old_profile) for it in victims]
            # Each of these is sent to a frozen replica, and then run by a live one.
            raced = [self.probe(it, resumed, is_keyed=True) for it in victims]
            twins = [Probe(self.desk, it.call, it.caller, is_keyed=True) for it in raced]
            for probe in twins:
                probe.finish()

        for probe in refused:
            assert probe.finish() == "not_sent", probe.response
        for probe in renewed:
            assert probe.finish() != "ok" or probe.mark == self.secrets[probe.caller.user], probe.response
        for kind, probes in {"resumed": released, "raced": raced, "slow": slow, "orphaned": orphans}.items():
            for probe in probes:
                self.record.events[f"{kind} call across a freeze: {probe.finish()}"] += 1
        self.stored += [it for it in slow + raced if "ok" in it.call.outcomes]
        until(lambda: all(map(self.has_arrived, held)), "the calls to the paused server to arrive")
        self.await_agreement()
        self.resume(paused)
        for probe in held:
            self.record.events[f"held call across a freeze: {probe.finish()}"] += 1
        while self.draining:
            self.fleet.await_exit(self.draining.pop())
        self.await_agreement()
        self.check_nothing_is_left()
        self.record.events["replicas frozen"] += how_many

    @contextmanager
    def frozen(self, victims: list[Proxy]) -> Iterator[None]:
        try:
            for victim in victims:
                victim.process.send_signal(signal.SIGSTOP)
            yield
        finally:
            for victim in victims:
                victim.process.send_signal(signal.SIGCONT)

    def change(self, method: str, path: str, body: Any = None) -> None:
        """Tries until it is acknowledged. A pause is not, while a frozen replica has its lease."""
        url, headers = f"{self.desk.ops}/api/v1{path}", {"Authorization": f"Bearer {ADMIN_TOKEN}"}

        def is_acknowledged() -> bool:
            status, text = http(method, url, body, headers)
            assert status in (200, 201, 204, 502), f"{method} {path}: {status} {text}"
            self.record.events["admin changes" if status != 502 else "admin changes that had to be repeated"] += 1
            return status != 502

        until(is_acknowledged, f"{method} {path}")

    def pause(self, server: str) -> None:
        self.change("POST", f"/servers/{server}/pause")
        self.paused[server] = len(self.record.calls)

    def resume(self, server: str) -> None:
        ran, later = self.ran(), list(self.record.calls.values())[self.paused.pop(server) :]
        held = [call for call in later if call.server == server]
        assert not [call for call in held if call.nonce in ran], "calls were sent to a paused server"
        self.record.events["calls begun during a pause"] += len(held)
        self.change("POST", f"/servers/{server}/resume")

    def put_secret(self, user: str) -> None:
        # The last character keeps one secret from being the start of another.
        secret = f"secret-{next(self.serials)}."
        self.change("PUT", f"/users/{user}/secrets/token", {"value": secret})
        if user in self.secrets:
            self.ended_secrets.append(self.secrets[user])
        self.secrets[user] = secret

    def forget(self, user: str) -> None:
        self.change("DELETE", f"/users/{user}")
        self.ended_secrets.append(self.secrets.pop(user))
        self.forgotten.add(user)

    def replace_server(self) -> None:
        old, self.server = self.server, f"added-{next(self.serials)}"
        self.change("POST", "/servers", {"name": self.server, **self.backend.entry()})
        if old:
            self.change("DELETE", f"/servers/{old}")

    def replace_profile(self) -> None:
        old, self.profile = self.profile, f"team-{next(self.serials)}"
        self.change("PUT", f"/profiles/{self.profile}", {"mcpServers": {ADDED: self.backend.entry()}})
        if old:
            self.change("DELETE", f"/profiles/{old}")

    def settle_user(self, home: Proxy) -> str:
        """A new user with a secret, and with a process and a stored result from this replica."""
        self.put_secret(user := f"resident-{next(self.serials)}")
        probe = self.probe(home, PERSONAL, user, is_keyed=True)
        assert (probe.finish(), probe.mark) == ("ok", self.secrets[user]), probe.response
        assert self.fleet.stdio_servers(having=self.secrets[user])
        self.stored.append(probe)
        return user

    def probe(
        self,
        replica: Proxy,
        server: str,
        user: str | None = None,
        prefix: str | None = None,
        profile: str | None = None,
        is_keyed: bool = False,
        seconds: float = 0,
    ) -> Probe:
        """With no `user`, the caller is a new one, whom the replica may serve itself."""
        nonce = f"probe-{next(self.serials)}"
        call = self.record.calls[nonce] = Call(nonce, server, f"{prefix or server}__{AWAITED_TOOL}")
        return Probe(replica, call, Caller(user or nonce, profile=profile), is_keyed, seconds)

    def ran(self) -> set[str]:
        return {line.partition(" ")[0] for line in self.fleet.journal.read_text().splitlines()}

    def has_arrived(self, probe: Probe) -> bool:
        return probe.has_answer() or bool(self.desk.admin("GET", f"/calls?user={probe.caller.user}"))

    def leases(self) -> set[int]:
        """The ports of the replicas that have one."""
        addresses = self.fleet.database.query("SELECT address FROM mcp_sidecar_replicas")
        return {int(address.rpartition(":")[2]) for address in addresses}

    def know_each_other(self) -> bool:
        replicas = self.fleet.replicas
        return all(
            it.metric("mcp_sidecar_replicas") == len(replicas) and http("GET", f"{it.ops}/readyz")[0] == 200
            for it in replicas
        )

    def await_agreement(self) -> None:
        def agrees(replica: Proxy) -> bool:
            servers = replica.admin("GET", "/servers")
            return (
                {it["name"] for it in servers if it["paused"]} == self.paused.keys()
                and [it["name"] for it in servers if it["source"] == "api"] == [self.server]
                and [it["name"] for it in replica.admin("GET", "/profiles")] == [self.profile]
            )

        for replica in self.fleet.replicas:
            if replica not in self.draining:
                until(partial(agrees, replica), f"{replica.config.stem} to agree with the last changes")

    def check_nothing_is_left(self) -> None:
        """Of forgotten users, and of secrets that have been replaced."""
        until(lambda: not any(map(self.fleet.stdio_servers, self.ended_secrets)), "their processes to end")
        self.ended_secrets.clear()
        assert self.forgotten.isdisjoint(it["user"] for it in self.desk.admin("GET", "/sessions"))
        rows = self.fleet.database.query("SELECT owner::json->>1, kind FROM mcp_sidecar_records WHERE owner LIKE '[%'")
        assert {f"{user}|secrets" for user in self.secrets} <= {*rows}
        left = [row for row in rows if row.partition("|")[0] in self.forgotten]
        assert not left, f"the store has these of forgotten users: {left}"

    def check_all_opens(self) -> None:
        """Every replica has been started with the new key alone."""
        until(self.know_each_other, "the replicas to know each other")
        self.desk = self.fleet.replicas[0]
        self.await_agreement()
        for replica in self.fleet.replicas:
            assert replica.admin("GET", "/status")["storeError"] is None
            for probe in (
                self.probe(replica, ADDED, prefix=self.server),
                self.probe(replica, ADDED, profile=self.profile),
            ):
                assert probe.finish() == "ok", probe.response
        for user, secret in self.secrets.items():
            probe = self.probe(self.random.choice(self.fleet.replicas), PERSONAL, user)
            assert (probe.finish(), probe.mark) == ("ok", secret), probe.response
        for probe in self.stored:
            if probe.caller.user not in self.forgotten:
                assert probe.repeat(self.random.choice(self.fleet.replicas)) == "ok", probe.response
                self.record.events["results replayed under a new key"] += 1
        # So that a long soak doesn't gather processes without end.
        for user in list(self.secrets):
            self.forget(user)
        self.stored.clear()
