"""Two replicas that reach PostgreSQL only through PgBouncer in transaction mode."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from rig import E2E, Proxy, Rig, free_port, until
from rig.postgres import Postgres, running_postgres

# There are fewer server connections than the replicas open. They take turns, and each is wiped after every
# transaction, so nothing that a replica leaves in a session can work by luck.
PGBOUNCER = """
[databases]
postgres = host=127.0.0.1 port={database_port} user=test
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_reset_query = DISCARD ALL
server_reset_query_always = 1
"""
LEDGER = {"command": sys.executable, "args": [str(E2E / "servers/ledger_server.py")], "inheritEnv": ["REPLICA"]}
CONFIG = {
    "mcpServers": {"ledger": LEDGER | {"isolation": "shared"}, "personal": LEDGER | {"env": {"T": "${secret:token}"}}},
    "sidecar": {"stateName": "pooled"},
}
TABLES = "SELECT tablename FROM pg_tables WHERE tablename LIKE 'mcp_sidecar_%'"


@dataclass
class Pooler:
    database: Postgres
    url: str


@pytest.fixture
def pooler(rig: Rig) -> Iterator[Pooler]:
    with running_postgres(rig) as database:
        # Like PostgreSQL, it refuses to run as root, so its file is where that one's user can read it.
        port, path = free_port(), database.folder / "pgbouncer.ini"
        path.write_text(PGBOUNCER.format(database_port=database.port, port=port))
        path.chmod(0o644)
        process = rig.spawn("pgbouncer", ["pgbouncer", path], **database.options)
        url = f"postgres://test@127.0.0.1:{port}/postgres"

        def is_ready() -> bool:
            assert process.poll() is None, (rig.folder / "pgbouncer.log").read_text()
            return subprocess.run([database.programs / "pg_isready", "--quiet", "--dbname", url]).returncode == 0

        until(is_ready, "PgBouncer")
        yield Pooler(database, url)


def record(proxy: Proxy, id: str, user: str, server: str = "ledger") -> str:
    """The name of the replica that has run the keyed call, or `failed`."""
    answer = proxy.call(f"{server}__record", {"id": id}, {"mcp-sidecar/idempotencyKey": id}, {"X-Mcp-User": user})
    return "failed" if "error" in answer or answer["result"].get("isError") else answer["result"]["content"][0]["text"]


def runs(rig: Rig) -> Counter[str]:
    return Counter(call for ledger in rig.folder.glob("*.ledger") for call in ledger.read_text().split())


def check_changes_spread(rig: Rig, a: Proxy, b: Proxy) -> None:
    a.admin("PUT", "/profiles/team", {"servers": ["ledger"]})
    until(lambda: b.admin("GET", "/profiles"), "the profile to reach b")
    b.admin("POST", "/servers", {"name": "added", "url": f"http://127.0.0.1:{free_port()}", "enabled": False})
    until(lambda: "added" in [it["name"] for it in a.admin("GET", "/servers")], "the server to reach a")

    a.admin("PUT", "/users/ann/secrets/token", {"value": "hers"})
    assert record(b, "with-secret", "ann", "personal") == "b"
    a.admin("DELETE", "/users/ann")
    until(lambda: "ann" not in [it["user"] for it in b.admin("GET", "/sessions")], "b to close her session")
    assert record(b, "forgotten", "ann", "personal") == "failed"

    a.admin("POST", "/servers/ledger/pause")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(record, b, "held", "bob")
        until(lambda: b.admin("GET", "/servers/ledger")["queued"], "the call to wait")
        assert "held" not in runs(rig)
        a.admin("POST", "/servers/ledger/resume")
        assert held.result() == "b"


def test_replicas_work_through_a_pooler_in_transaction_mode(rig: Rig, pooler: Pooler) -> None:
    def start(name: str) -> Proxy:
        env = {"MCP_SIDECAR_STORE": pooler.url, "MCP_SIDECAR_STATE_KEY": "0123456789abcdef" * 4, "REPLICA": name}
        return rig.proxy(CONFIG, env, name)

    # Both find an empty database.
    assert not pooler.database.query(TABLES)
    with ThreadPoolExecutor() as threads:
        a, b = threads.map(start, "ab")
    assert {"mcp_sidecar_records", "mcp_sidecar_changes", "mcp_sidecar_locks"} <= {*pooler.database.query(TABLES)}
    until(lambda: all(it.metric("mcp_sidecar_replicas") == 2 for it in (a, b)), "the replicas to meet")

    check_changes_spread(rig, a, b)

    # Each key is sent to both replicas at once. Its user is new, so they race for the home too.
    calls = [f"raced-{number}" for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        races = {id: [threads.submit(record, it, id, f"user-{id}") for it in (a, b)] for id in calls}
    served = {id: {answer.result() for answer in answers} for id, answers in races.items()}
    assert all(names in ({"a"}, {"b"}) for names in served.values()), served

    # Once `a` is gone, only the store knows what it has run.
    a.process.terminate()
    assert a.process.wait(60) == 0
    assert {id: {record(b, id, f"user-{id}")} for id in calls} == served
    assert runs(rig) == Counter([*calls, "with-secret", "held"])
    assert b.admin("GET", "/status")["storeError"] is None
    assert "ERROR" not in (rig.folder / "postgres.log").read_text()
